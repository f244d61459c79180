"""Which of the steps that were taken on unfinished input still stand."""

import re
from dataclasses import replace
from typing import NamedTuple

from edgespec._api.arguments import append_turn, parse_text
from edgespec._tools.attempt import Attempt
from edgespec._tools.call_patterns import is_grounded
from edgespec._tools.tool_loop import Transcript
from edgespec._tools.toolbox import ToolRunner


class Checkpoint(NamedTuple):
    """Where an attempt stands before a step."""

    text: str
    """As much of the input as the model has seen."""
    transcript: Transcript
    attempt: Attempt
    epoch: int | None
    """That of the tools, as the attempt began."""


class Checkpoints:
    """The steps of tentative attempts, one after the other, that a later attempt may build on."""

    def __init__(self, settled: Transcript, blank: Attempt, runner: ToolRunner) -> None:
        """`settled` has all that committed attempts have done, and `blank` has done nothing."""
        self.settled = settled
        self._blank, self._runner = blank, runner
        self._kept: list[Checkpoint] = []

    @property
    def num_steps(self) -> int:
        return len(self._kept)

    def start_over(self, settled: Transcript) -> None:
        self.settled, self._kept = settled, []

    def resume(self, text: str) -> Checkpoint:
        """Return the start of an attempt: the steps that still stand, and then the new words."""
        standing = [self._stands(one, text) for one in self._kept]
        del self._kept[[*standing, False].index(False) :]
        first = Checkpoint("", self.settled, self._blank, None)
        seen, transcript, attempt, _ = self._kept[-1] if self._kept else first
        transcript = _with_message(transcript, text.removeprefix(seen).strip())
        return Checkpoint(text, transcript, attempt.fork(), self._runner.epoch)

    def keep(self, present: Checkpoint) -> None:
        """Take note of an attempt's step, whose calls have just got their results."""
        if not present.attempt.is_committed:
            copy = _with_message(present.transcript, "")
            self._kept.append(present._replace(transcript=copy, attempt=present.attempt.fork()))

    def is_fresh(self, checkpoint: Checkpoint) -> bool:
        """Another user of the toolbox may have changed what marked calls have read."""
        return checkpoint.epoch is not None and checkpoint.epoch == self._runner.epoch

    def would_stand(self, present: Checkpoint, text: str) -> bool:
        """Return whether an attempt's step may yet be of use, now that the input is `text`."""
        return _extends(text, present.text) and all(self._stands(one, text) for one in self._kept)

    def is_grounded(self, transcript: Transcript, text: str) -> bool:
        """Return whether the last reply's arguments come from the input, the chat or its results.

        On too few words a model makes them up, and the results would then mislead it.
        """
        calls, sources = transcript.replies[-1].tool_calls, [text]
        sources += (parse_text(one.get("content"), "content") for one in self.settled.messages)
        sources += (one.content for one in transcript.results if one.call not in calls)
        return all(is_grounded(call, sources) for call in calls)

    def _stands(self, checkpoint: Checkpoint, text: str) -> bool:
        return (
            _extends(text, checkpoint.text)
            and self.is_fresh(checkpoint)
            and self.is_grounded(checkpoint.transcript, text)
        )


def _extends(text: str, seen: str) -> bool:
    """Return whether only whole words have been added. "do" does not lead to "don't"."""
    return text.startswith(seen) and not re.match(r"\S*\w", text.removeprefix(seen))


def _with_message(transcript: Transcript, text: str) -> Transcript:
    """Return a copy that ends with the user's text, if there is any."""
    messages = list(transcript.messages)
    if text:
        append_turn(messages, {"role": "user", "content": text})
    return replace(
        transcript,
        messages=messages,
        replies=list(transcript.replies),
        results=list(transcript.results),
        reached_limit=False,
    )
