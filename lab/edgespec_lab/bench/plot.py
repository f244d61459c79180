"""The plot of measured speed over the link. It needs matplotlib."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from edgespec_lab.bench.summary import Row


def plot(rows: Sequence[Row], title: str) -> Figure:
    """What ran on one link is a level line. The draft model alone would dwarf the rest."""
    rows = [
        row for row in rows if row.temperature == rows[0].temperature and row.mode != "draft-alone"
    ]
    links = list(dict.fromkeys(row.link for row in rows))
    if all(link.isdecimal() for link in links):
        links.sort(key=int)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    by_speed = sorted(rows, key=lambda row: -row.ratio)
    for number, mode in enumerate(dict.fromkeys(row.mode for row in by_speed)):
        points = sorted((links.index(row.link), row) for row in rows if row.mode == mode)
        places, shown, colour = [p for p, _ in points], [row for _, row in points], f"C{number}"
        if len(shown) == 1:
            axes.axhline(shown[0].ratio, color=colour, linestyle="--", label=mode)
        else:
            axes.plot(places, [row.ratio for row in shown], "o-", color=colour, label=mode)
            lows, highs = zip(*(row.ratio_interval for row in shown), strict=True)
            axes.fill_between(places, lows, highs, color=colour, alpha=0.15)
    axes.set_xticks(range(len(links)), links)
    axes.set(xlabel="link, or its RTT in ms", ylabel="speed over plain streaming (ar)", ylim=0)
    axes.set_title(title, size=10)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
