"""Drafts from logits that the target has computed anyway, so only the verifier can run it.

A pass gives a row of logits after every node, accepted or not. Each is a guess for the next time
that the same few tokens come up (Token Recycling, arXiv 2408.08696). Two more rows are at hand for
the token after a rejection: that of the rejected guess, since what would follow " big" may well
follow " large", and that of its parent, whose runner-up may merely have been put off.

Where the target has no row yet, the device's drafts stand in for one. So a draft that has come too
late for its own place in the reply is still of use for the next place like it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from edgespec_protocols.draft.recycled_rows import (
    Gram,
    RecycledRows,
    Row,
    pack_row,
    pack_rows,
    unpack_row,
)
from edgespec_protocols.draft.source import BestTokens, Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.draft.tuning import RecyclingTuning as Tuning
from edgespec_protocols.sampling.noise import gumbel, noise_bits, noise_key
from edgespec_protocols.wire.block import Block

_MAX_GRAM = len(Tuning.GRAM_WEIGHTS)


class Recycling(Source):
    """Guesses from a mixture of such rows, below the likely nodes where no source knows better."""

    def __init__(self, rows: RecycledRows) -> None:
        self._rows = rows

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self._noise_key = noise_key(context.options.seed, context.prompt_ids)
        self.update(tree.root, ())

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        length = len(self.tree.committed)
        self._places = {self.tree.root: (self._gram_at(length), length)}
        """For the nodes that it has come to since: their gram, and the length of the reply."""
        self._is_root_new, self._num_overheard = True, 0
        self._near_root: dict[int, float] = {}
        """The weight that the rows around the last rejection give to each token."""

    def observe(
        self, old_root: Node, tokens: Sequence[int], nodes: Sequence[Node], best: BestTokens
    ) -> None:
        rows = dict(zip([old_root, *nodes], pack_rows(*best(Tuning.ROW_LENGTH)), strict=True))
        grams = {old_root: self._gram_at(len(self.tree.committed) - len(tokens))}
        scored = [old_root]
        for parent in scored:  # downwards, since the commit has cut some ways up
            for node in filter(rows.__contains__, parent.children.values()):
                grams[node] = (*grams[parent], node.token)[-_MAX_GRAM:]
                scored.append(node)
        accepted = [old_root, *old_root.follow(tokens[:-1])]
        for node in [*reversed(nodes), *accepted]:  # so the likelier text has the last word
            for gram in _endings(grams[node]):
                self._rows.add(self.context.owner, gram, rows[node])
        self._near_root = _weigh_rejection(accepted[-1], tokens[-1], rows)

    def overhear(self, block: Block) -> None:
        self._num_overheard += len(block.nodes)
        if self._num_overheard > Tuning.MAX_OVERHEARD or block.position > len(self.tree.committed):
            return
        grams, children = [self._gram_at(block.position)], defaultdict[int, dict[int, float]](dict)
        for parent, token, chance in block.nodes:
            grams.append((*grams[parent], token)[-_MAX_GRAM:])
            children[parent][token] = chance
        for parent, chances in children.items():
            for gram in _endings(grams[parent]):
                if not self._rows.find(self.context.owner, gram):
                    self._rows.add(self.context.owner, gram, pack_row(chances))

    def propose(self, demand: Demand) -> bool:
        places, has_guessed = self._places, False
        least = max(
            Tuning.MIN_SHARE_OF_PRICE * demand.price + demand.min_value(Tuning.GUESS_S),
            Tuning.MIN_SURVIVAL,
        )
        least_value = Tuning.MIN_PARENT_FACTOR * least
        for survival, node in self.likely_nodes(least_value, Tuning.MAX_DEPTH):
            if node.parent is None:
                is_new, self._is_root_new = self._is_root_new, False
            elif is_new := node not in places:
                gram, length = places[node.parent]
                places[node] = (*gram, node.token)[-_MAX_GRAM:], length + 1
            if is_new and survival * (Tuning.COVERAGE - node.coverage) >= least_value:
                chances = self._estimate(*places[node], {} if node.parent else self._near_root)
                likely = {token: one for token, one in chances.items() if survival * one >= least}
                has_guessed |= self.tree.propose(self, node, likely)
        return has_guessed

    def _gram_at(self, length: int) -> Gram:
        """Return the last tokens at that length of the reply."""
        reply = self.tree.committed[max(length - _MAX_GRAM, 0) : length]
        return (*self.context.prompt_ids[-_MAX_GRAM:], *reply)[-_MAX_GRAM:]

    def _estimate(self, gram: Gram, position: int, given: Mapping[int, float]) -> dict[int, float]:
        """Weights are odds against the target's pick being in none of the rows."""
        weights, others = dict(given), 1.0
        for ending, weight in zip(_endings(gram), Tuning.GRAM_WEIGHTS, strict=False):
            if row := self._rows.find(self.context.owner, ending):
                for token, probability in unpack_row(row):
                    weights[token] = weights.get(token, 0) + weight * probability
        if weights and (temperature := self.context.options.temperature):
            # The noise is known and the logits are not, so it tells only a part of the outcome.
            part = temperature / math.hypot(temperature, Tuning.LOGIT_ERROR)
            noise = gumbel(noise_bits(self._noise_key, position, np.array([*weights])))
            factors = np.exp(part * noise).tolist()
            weights = {
                token: weights[token] * one for token, one in zip(weights, factors, strict=True)
            }
            others = math.gamma(1 - min(part, 0.99))  # the mean of such a factor
        total = others + sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}


def _endings(gram: Gram) -> list[Gram]:
    """Shortest first."""
    return [gram[-length:] for length in range(1, len(gram) + 1)]


def _weigh_rejection(parent: Node, picked: int, rows: Mapping[Node, Row]) -> dict[int, float]:
    rivals = {token: one for token, one in unpack_row(rows[parent]) if token != picked}
    scale = Tuning.RUNNER_UP_WEIGHT / (sum(rivals.values()) or 1)
    weights = {token: scale * one for token, one in rivals.items()}
    if rejected := [node for node in parent.children.values() if node in rows]:
        nearest = max(rejected, key=lambda node: rivals.get(node.token, 0))
        for token, probability in unpack_row(rows[nearest]):
            weights[token] = weights.get(token, 0) + Tuning.REJECTED_WEIGHT * probability
    return weights
