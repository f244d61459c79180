"""The prompts and replies that retrieval has seen, kept from one request to the next.

Text is cut into *passages*, which mostly are a chat's messages. Each is indexed once, however many
prompts repeat it and wherever in them it stands. So a turn pays only for what it adds to its chat.
"""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from edgespec_protocols.draft.retrieval.corpus import GAP, MAX_GRAM_LENGTH, Corpus
from edgespec_protocols.draft.retrieval.escapes import Spelling, respell
from edgespec_protocols.draft.retrieval.record import Record
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.draft.tuning import HistoryTuning as Tuning


class Recall(NamedTuple):
    """What the history holds for one reply."""

    corpus: Corpus
    bounds: Sequence[int]
    """In order, the places where the passages of its own prompt start and end."""
    rest: Sequence[int]
    """The prompt's last passage, which the reply goes on with. The corpus does not have it."""
    record: Record
    """That of all the owner's replies."""

    def is_in_prompt(self, place: int) -> bool:
        return bisect_right(self.bounds, place) % 2 == 1


class History:
    """All owners share the room, and none sees another's text."""

    def __init__(self, lock: AbstractContextManager[object] | None = None) -> None:
        """It needs a lock if several threads may `recall`."""
        self._lock = lock or nullcontext()
        self._archives: dict[object, _Archive] = {}
        """By owner, in the order of their last use."""
        self._replies = deque[tuple[object, "array[int]"]]()
        """Those that have ended since the last `recall`."""

    def __len__(self) -> int:
        """Return the room that it takes, in tokens."""
        return sum(len(one.corpus) + Tuning.TABLE_TOKENS for one in self._archives.values())

    def recall(self, context: DraftContext, spelling: Spelling | None) -> Recall:
        """Take in a prompt, and return all that its reply may repeat."""
        text = array("I", context.prompt_ids)
        cuts = _cut(text, context.end_tokens)
        latest = [cut for cut in cuts if len(text) - cut <= Tuning.MAX_PROMPT_TOKENS]
        with self._lock:
            self._index_replies(context.end_tokens, spelling)
            archive = self._archives.pop(context.owner, None) or _Archive()
            self._archives[context.owner] = archive
            bounds = archive.add(text, latest, spelling)
            while len(self) > Tuning.MAX_TOKENS:
                del self._archives[next(iter(self._archives))]
            return Recall(archive.corpus, bounds, text[cuts[-1] :], archive.record)

    def add_reply(self, owner: object, text: Sequence[int]) -> None:
        """Take in a recall's `rest` with the reply after it. Any thread may, without waiting."""
        self._replies.append((owner, array("I", text)))

    def _index_replies(self, end_tokens: Collection[int], spelling: Spelling | None) -> None:
        while self._replies:
            owner, text = self._replies.popleft()
            if archive := self._archives.get(owner):
                archive.add(text, sorted({*_cut(text, end_tokens), len(text)}), spelling)


class _Archive:
    """One owner's passages, each in both of its spellings."""

    def __init__(self) -> None:
        self.corpus = Corpus(Tuning.MAX_OWNER_TOKENS // 2)
        self.record = Record()
        self._bounds: dict[int, tuple[int, ...]] = {}
        """By a passage's hash: where its other spelling starts and ends, and where it does."""

    def add(self, text: "array[int]", cuts: Sequence[int], spelling: Spelling | None) -> list[int]:
        """Index the new passages between `cuts`, and return the bounds of all of them."""
        if len(self.corpus) > Tuning.MAX_OWNER_TOKENS:
            self._drop_older_half()
        spans = {hash(text[start:end].tobytes()): (start, end) for start, end in pairwise(cuts)}
        new = {key: span for key, span in spans.items() if key not in self._bounds}
        base, added, bounds = len(self.corpus), array("I"), {key: list[int]() for key in new}
        # The other spellings come first, since of two equal matches the later wins.
        for is_respelled in (True, False):
            last_end = None
            for key, (start, end) in new.items():
                if start != last_end:
                    added.append(GAP)
                    if not is_respelled:  # what led up to a passage helps to find its start
                        added += text[max(start - MAX_GRAM_LENGTH, 0) : start]
                bounds[key].append(base + len(added))
                passage, last_end = text[start:end], end
                added.extend(respell(passage, spelling) if is_respelled else passage)
                bounds[key].append(base + len(added))
        self.corpus.extend(added)
        self._bounds |= {key: tuple(own) for key, own in bounds.items()}
        return sorted(chain.from_iterable(map(self._bounds.__getitem__, spans)))

    def _drop_older_half(self) -> None:
        """Replies that are running keep the old corpus, in which their cursors stand."""
        kept = self.corpus.tokens[-(Tuning.MAX_OWNER_TOKENS // 2) :]
        first_kept, old_length = len(self.corpus) - len(kept), len(self.corpus)
        self.corpus = Corpus(len(kept))
        self.corpus.extend(kept)
        shift = old_length - len(self.corpus)
        self._bounds = {
            key: tuple(bound - shift for bound in bounds)
            for key, bounds in self._bounds.items()
            if bounds[0] >= first_kept
        }


def _cut(text: "array[int]", end_tokens: Collection[int]) -> list[int]:
    """Return where each passage starts. The last is unfinished, and may be empty."""
    is_end = np.isin(np.frombuffer(text, np.uint32), list(end_tokens), kind="sort")
    cuts = [0]
    for end in (np.flatnonzero(is_end) + 1).tolist():
        cuts += range(cuts[-1] + Tuning.MAX_PASSAGE_TOKENS, end, Tuning.MAX_PASSAGE_TOKENS)
        if end - cuts[-1] >= Tuning.MIN_PASSAGE_TOKENS:
            cuts.append(end)
    return [*cuts[:-1], *range(cuts[-1], len(text) + 1, Tuning.MAX_PASSAGE_TOKENS)]
