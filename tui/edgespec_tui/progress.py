"""Progress on standard error: bars on a terminal, and one line per stage in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from edgespec_engines.files import Progress
from edgespec_tui.terminal import say


@contextmanager
def show_progress(activity: str) -> Iterator[Progress]:
    """Show `activity`, and below it the stage that the yielded callback last reported."""
    console = Console(stderr=True)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # a file or a pipe must get its lines
        disable=not console.is_terminal,
        refresh_per_second=2,  # drawing takes time from the models
    )
    display.add_task(activity, total=None)
    stage = display.add_task("", visible=False)

    def report(label: str, done: int, total: int) -> None:
        if label != display.tasks[stage].description and not console.is_terminal:
            say(label)
        display.update(stage, description=label, completed=done, total=total, visible=done < total)

    with display:
        yield report
