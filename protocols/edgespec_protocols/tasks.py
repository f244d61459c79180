"""Background tasks whose failure somebody hears of. asyncio alone would keep it to itself."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

logger = logging.getLogger("edgespec")

OnFailure = Callable[[BaseException], object]


def spawn(work: Coroutine[Any, Any, None], on_failure: OnFailure) -> asyncio.Task[None]:
    """Start a task. If it raises, that is logged, and its owner is told through `on_failure`."""
    task = asyncio.create_task(work)  # noqa: TID251
    report_failure(task, on_failure)
    return task


def report_failure(task: asyncio.Task[None], on_failure: OnFailure) -> None:
    def report(_: object) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("A background task failed", exc_info=error)
            on_failure(error)

    task.add_done_callback(report)
