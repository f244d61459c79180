"""Saving plots. matplotlib is optional, so a command imports what draws only once it is needed."""

from pathlib import Path
from typing import TYPE_CHECKING

from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_protocols.errors import RequestError
from edgespec_tui.output.terminal import say

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def can_plot() -> bool:
    """If not, this tells the user what is missing."""
    if not (has_matplotlib := is_installed("plot")):
        say(f"With matplotlib, this command would also draw a plot. {how_to_install('plot')}")
    return has_matplotlib


def save_plot(figure: "Figure", path: Path, flag: str) -> None:
    try:
        figure.savefig(path, metadata={"Date": None})
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror}. Choose another {flag}."
        ) from None


def save_plot_beside(figure: "Figure", output: Path) -> None:
    save_plot(figure, path := output.with_name(output.stem + "-plot.svg"), "--output")
    say(f"The plot is in {path}.")
