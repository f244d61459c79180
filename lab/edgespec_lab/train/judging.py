"""A head's tokens per pass: greedy decoding is replayed on held-out answers, with no target.

The head drafts as it does on a verifier, but at no cost. So heads of all kinds are judged alike.
"""

from collections.abc import Callable, Sequence
from itertools import islice

import torch

from edgespec_engines.heads.head import Head
from edgespec_engines.heads.source import HeadSource, source_maker
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups
from edgespec_lab.train.answers import Answer, Answers
from edgespec_lab.train.head_trainee import HeadTrainee
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.options import Options

NUM_NODES = 8
_MAX_ANSWERS = 200
_ANSWERS_AT_ONCE = 16

_Choice = Callable[[HeadSource], list[Node]]
"""Returns the nodes that a pass would score, of those that a source has drafted so far."""


@torch.no_grad()
def tokens_per_pass(trainee: HeadTrainee, answers: Answers) -> dict[str, float]:
    """Count from each reply's second token, with a tree and with a chain."""
    head, indices = trainee.as_head(_ANSWERS_AT_ONCE), range(min(len(answers), _MAX_ANSWERS))
    choices = {"tree": _likeliest_nodes, "chain": _best_line}
    num_tokens, num_passes = 0, dict.fromkeys(choices, 0)
    for start in indices[::_ANSWERS_AT_ONCE]:
        some = [answers.read(one, trainee.device) for one in indices[start:][:_ANSWERS_AT_ONCE]]
        some = [one._replace(features=trainee.features(one)) for one in some]
        num_tokens += sum(len(one.top_tokens) - 1 for one in some)
        for shape, choose in choices.items():
            num_passes[shape] += _count_passes([_Replay(head, one) for one in some], choose)
    return {shape: num_tokens / max(count, 1) for shape, count in num_passes.items()}


class _Replay:
    """One reply, whose hidden states come from its answer."""

    def __init__(self, head: Head, answer: Answer) -> None:
        self._head, self._features = head, answer.features
        length = len(answer.tokens)
        self._cache = KVCache(Groups(head.stages), Capacity(length, length, 1, 0, length))
        self._tokens, self._num_read = answer.tokens.tolist(), 0
        self._prompt_length = answer.prompt_length
        self.source = source_maker(head, self._cache.sequences)()
        context = DraftContext([], Options(seed=0, temperature=0), vocab_size=0, end_tokens=())
        self.source.begin(context, DraftTree())
        self.commit(1)

    @property
    def rest(self) -> list[int]:
        """The tokens that are still to come."""
        return self._tokens[self._prompt_length + len(self.source.tree.committed) :]

    def commit(self, count: int) -> None:
        tree, tokens = self.source.tree, self.rest[:count]
        old_root = tree.root
        tree.commit(*tokens)
        self.source.update(old_root, tokens)
        unread = slice(self._num_read, self._prompt_length + len(tree.committed) - 1)
        layout = self._cache.extend([SequenceInput(Demand().sequence, self._tokens[unread])])
        self._head.read(layout, self._features[unread])
        self._num_read = unread.stop


def _count_passes(replays: Sequence[_Replay], choose: _Choice) -> int:
    count = 0
    while replays := [one for one in replays if one.rest]:
        sources = [one.source for one in replays]
        while wanted := {one: nodes for one in sources if (nodes := _open_nodes(one, choose))}:
            HeadSource.guess_below(wanted)
        for one in replays:
            accepted = set(choose(one.source)).intersection(one.source.tree.root.follow(one.rest))
            one.commit(1 + len(accepted))
        count += len(replays)
    return count


def _open_nodes(source: HeadSource, choose: _Choice) -> list[Node]:
    """Return the topmost nodes of the choice below which a guess might change it."""
    nodes = list(filter(source.is_open, [source.tree.root, *choose(source)]))
    return [node for node in nodes if node.parent not in nodes]


def _likeliest_nodes(source: HeadSource) -> list[Node]:
    return [node for _, node in islice(source.tree.by_survival(), NUM_NODES)]


def _best_line(source: HeadSource) -> list[Node]:
    node = source.tree.root
    while len(node.path()) < NUM_NODES and (guesses := node.guesses.get(source)):
        node = node.children[next(iter(guesses))]
    return node.path()
