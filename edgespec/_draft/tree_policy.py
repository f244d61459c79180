"""Where the drafter spends its time, and what it sends. No clocks, sockets or tensors here.

A node is worth its survival, times the chance that it is in time. If the reply does run through
it, the verifier's way there is known: each pass takes the nodes that have arrived and are worth
their price, and one token more. Its own guesses take it further, at a rate that it reports. So
every node is due for some pass.
"""

from collections.abc import Iterator

from edgespec._draft.verifier_timing import DraftTiming
from edgespec._tuning import TreeTuning as Tuning
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import CanExpand
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.wire.block import MAX_BLOCK_NODES

_BLOCK_BYTES = 25
_NODE_BYTES = 6


_Forecast = tuple[Node, float, int, float]
"""When the verifier will come to a node, if the reply runs through it. After the node come:

- its survival;
- its *due pass*, the last that can pick its token, which is if the verifier guesses none;
- its *next pass*, which picks the token after it, on average. The same one, if it scores the node.

Each round makes hundreds, and a named tuple takes several times longer to make.
"""


class TreePolicy:
    """Expands the most valuable leaves, as many at once as gives the most value per second.

    Value makes no difference between the main line and a side branch, so the tree prepares for a
    rejection just as far as one is likely.
    """

    def begin(self, tree: DraftTree) -> None:
        """Start on a reply. The drafter keeps `tree` up to date."""
        self._tree = tree
        self._sent_at: dict[Node, float] = {}
        self._told: dict[Node, float] = {}
        """The chance with which each was last sent."""

    def value_nodes(
        self, timing: DraftTiming, can_expand: CanExpand, cost: PassCost
    ) -> dict[Node, float]:
        """Return what each node would be worth in a source's next pass."""
        first_pass, values = timing.first_pass(timing.now + cost.seconds(1)), {}
        for node, survival, _, next_pass in self._forecast(timing):
            num_late = first_pass - next_pass
            decay = Tuning.VALUE_PER_LATE_PASS if num_late > 0 else Tuning.VALUE_PER_EARLY_PASS
            value = survival * decay ** abs(num_late)
            if value >= Tuning.MIN_VALUE and can_expand(node):
                values[node] = value
        return values

    def min_value(self, timing: DraftTiming) -> float:
        """Return what the nodes of a pass must be worth together."""
        discount: float = Tuning.MIN_PASS_VALUE_PER_DELAY ** (timing.delay_s / timing.pass_s)
        return Tuning.MIN_PASS_VALUE * discount

    def to_send(self, timing: DraftTiming) -> list[Node]:
        """Return the next block's nodes: the likeliest that are still in time, as far as they fit.

        What finds no room now is weighed afresh next time, so nothing stale is ever queued.
        """
        first_pass = timing.first_pass(timing.now)
        floor = max(Tuning.SENT_SHARE_OF_PRICE * timing.price, Tuning.MIN_SENT_CHANCE)
        forecasts = list(self._forecast(timing))
        sent_at = {
            node: self._sent_at[node] for node, _, _, _ in forecasts if node in self._sent_at
        }
        wanted = {
            node: survival
            for node, survival, due_pass, _ in forecasts
            if due_pass >= first_pass
            and survival >= timing.min_survival
            and (
                abs(node.chance - self._told[node]) > Tuning.CHANGE_WORTH_TELLING
                if node in sent_at
                else node.chance >= floor
            )
        }
        room = min((timing.room_bytes - _BLOCK_BYTES) / _NODE_BYTES, MAX_BLOCK_NODES)
        block: dict[Node, float] = {}
        for one in sorted(wanted, key=wanted.__getitem__, reverse=True):
            path = {node: timing.now for node in one.path() if node not in block}
            if len(block) + len(path) <= room:
                block |= path
        self._sent_at = block | sent_at
        self._told = {
            node: node.chance if node in block else self._told[node] for node in self._sent_at
        }
        return list(block)

    def _forecast(self, timing: DraftTiming) -> Iterator[_Forecast]:
        """Yield the nodes that are likely enough to matter, taking unsent ones to leave now."""
        # No pass scores drafts of the first token, and the next has those sent during the prefill.
        price = timing.price if self._tree.committed else 2
        arrivals = {at: timing.first_pass(at) for at in {timing.now, *self._sent_at.values()}}
        miss_rate = 1 - timing.local_hit_rate
        stack = [(self._tree.root, 1.0, 1.0, 1, 1.0, price)]
        while stack:
            parent, parent_survival, parent_pass, due_pass, within_pass, price = stack.pop()
            for node in parent.children.values():
                if (survival := parent_survival * node.chance) < Tuning.MIN_VALUE:
                    continue
                arrival = arrivals[self._sent_at.get(node, timing.now)]
                chance = within_pass * node.chance
                is_scored = arrival <= due_pass and chance >= price
                # If it is not there, the verifier needs a further pass unless it guesses the token.
                next_pass = parent_pass
                if not is_scored or arrival > parent_pass:
                    next_pass += (min(arrival - parent_pass, 1) if is_scored else 1) * miss_rate
                yield node, survival, due_pass, next_pass
                if node.children:
                    below = (due_pass, chance) if is_scored else (due_pass + 1, 1.0)
                    stack.append((node, survival, next_pass, *below, timing.price))
