"""Saving plots, where matplotlib is installed."""

from importlib import import_module
from pathlib import Path

from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_protocols.errors import RequestError
from edgespec_tui.output.terminal import say


def save_plot(path: Path, flag: str, module: str, *data: object) -> None:
    """Save the figure that a module's `plot` makes of `data`. Only now is matplotlib imported."""
    try:
        import_module(module).plot(*data).savefig(path, metadata={"Date": None})
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror}. Choose another {flag}."
        ) from None


def save_plot_beside(output: Path, module: str, *data: object) -> None:
    if is_installed("plot"):
        save_plot(path := output.with_name(output.stem + "-plot.svg"), "--output", module, *data)
        say(f"The plot is in {path}.")
    else:
        say(f"With matplotlib, this command would also draw a plot. {how_to_install('plot')}")
