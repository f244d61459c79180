"""The plot of throughput against each user's speed. It needs matplotlib."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from edgespec_lab.bench.load.summary import Row


def plot(rows: Sequence[Row], title: str) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for mode in dict.fromkeys(row.mode for row in rows):
        shown = [row for row in rows if row.mode == mode]
        points = [(row.mean_user_tokens_per_s, row.tokens_per_s) for row in shown]
        is_fixed = mode.startswith("fixed")
        axes.plot(*zip(*points, strict=True), ".:" if is_fixed else "o-", label=mode)
        for row, point in zip([] if is_fixed else shown, points, strict=False):
            axes.annotate(str(row.num_clients), point, (5, 5), textcoords="offset points")
    axes.set(xlabel="tokens/s of each user", ylabel="tokens/s of all users", xlim=0, ylim=0)
    axes.set_title(f"{title}\nNumbers are clients. Drafts are replayed; passes are real.", size=10)
    axes.legend()
    return figure
