"""Putting a benchmark's plot beside its results."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from edgespec_protocols.errors import RequestError
from edgespec_tui.terminal import say


def save_plot(output: Path, draw: Callable[[Path], None]) -> None:
    """`draw` is called only if matplotlib is there."""
    if not find_spec("matplotlib"):
        say("For a plot, install edgespec's `plot` extra and run this again.")
        return
    path = output.with_name(output.stem + "-plot.svg")
    try:
        draw(path)
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from None
    say(f"The plot is in {path}.")
