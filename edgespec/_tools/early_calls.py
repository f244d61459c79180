"""Calls that are started on a guess, during one reply.

A guess can only start a tool that the user has marked. Its result counts only if the verified call
is the same and no other kind of tool has run since. So the transcript does not depend on guesses.
"""

import asyncio
from dataclasses import dataclass, replace

from edgespec._tools.tool import Predictor, ToolResult, canonical, read_arguments
from edgespec._tools.toolbox import ToolRunner
from edgespec_protocols.wire.messages import ToolCall


@dataclass(slots=True)
class EarlyCall:
    """A call that was started on a guess. The tool has seen its arguments, used or not."""

    name: str
    arguments: str
    predictor: Predictor
    is_used: bool = False


@dataclass(frozen=True, slots=True)
class _Started:
    """A call that was started before the reply asked for it."""

    record: EarlyCall
    epoch: int
    task: asyncio.Task[ToolResult]


class EarlyCalls:
    """Decides which guessed calls may start, and whether their results still count."""

    def __init__(self, runner: ToolRunner, records: list[EarlyCall]) -> None:
        self._runner, self._records = runner, records
        self._started: dict[tuple[str, str], _Started] = {}
        self._budget = runner.early_budget

    def guess(self, predictor: Predictor, call: ToolCall) -> None:
        key, epoch = _key(call), self._runner.epoch
        is_allowed = call.name in self._runner.early and self._budget > 0
        if is_allowed and epoch is not None and key and key not in self._started:
            self._budget -= 1
            self._records.append(record := EarlyCall(*key, predictor))
            # Whatever goes wrong in it becomes its result.
            task = asyncio.create_task(self._runner.run(call))  # noqa: TID251
            self._started[key] = _Started(record, epoch, task)

    def stop_guessing(self) -> None:
        self._budget = 0

    async def run(self, call: ToolCall) -> ToolResult:
        """Return the result of a verified call."""
        started = self._started.get(key) if (key := _key(call)) else None
        if started is None or started.record.is_used or started.epoch != self._runner.epoch:
            return await self._runner.run(call)
        started.record.is_used = True
        return replace(await started.task, call=call, predictor=started.record.predictor)

    def close(self) -> None:
        self.stop_guessing()
        for started in self._started.values():
            started.task.cancel()


def _key(call: ToolCall) -> tuple[str, str] | None:
    arguments = read_arguments(call)
    return None if arguments is None else (call.name, canonical(arguments))
