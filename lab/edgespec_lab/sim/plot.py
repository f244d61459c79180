"""The plot of the speed-up over RTT, with a panel for each verifier. It needs matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

_LINES = {"edgespec": "o-", "stop_and_wait": ".--", "server_side": ":"}


def plot(links: Sequence[str], panels: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    figure = Figure(figsize=(1 + 2.8 * len(panels), 3.6), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, results) in zip(row, panels.items(), strict=True):
        axes.axhline(1, color="grey", linewidth=0.8)
        for name, style in _LINES.items():
            values = [result[name] for result in results]
            axes.plot(links, values, style, label=name.replace("_", "-"))
        axes.set(title=f"verifier step {title}", xlabel="link, or its RTT in ms")
    row[0].set(ylabel="simulated speed over plain streaming", ylim=0)
    row[0].legend()
    return figure
