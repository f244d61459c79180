"""Putting a benchmark's plot beside its results."""

from collections.abc import Callable
from pathlib import Path

from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_protocols.errors import RequestError
from edgespec_tui.output.terminal import say


def save_plot(output: Path, draw: Callable[[Path], None]) -> None:
    """`draw` is called only if matplotlib is there."""
    if not is_installed("plot"):
        say(f"With matplotlib, this command would also draw a plot. {how_to_install('plot')}")
        return
    path = output.with_name(output.stem + "-plot.svg")
    try:
        draw(path)
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from None
    say(f"The plot is in {path}.")
