"""The `Engine` of rank 0."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import msgspec

from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.parallel import orders
from edgespec_engines.backends.torch.parallel.group import Group, join
from edgespec_engines.interface import Capacity, Engine, Extent, Output, SequenceInput
from edgespec_engines.models.files import Model
from edgespec_protocols.draft.tree import Node


class Leader:
    """Runs its share of the model, and has the followers do to theirs whatever it does.

    Only a pass needs them. So the other calls wait, and travel in one broadcast with the next.
    """

    def __init__(self, engine: Engine, group: Group, num_ranks: int) -> None:
        self._engine, self._group = engine, group
        self.name, self.tokenizer, self.capacity = engine.name, engine.tokenizer, engine.capacity
        device = f"{engine.placement.device}, {num_ranks} ranks"
        self.placement = msgspec.structs.replace(engine.placement, device=device)
        self.backend = f"{engine.backend}, {group.num_local_ranks} ranks on this machine"
        self.head_source = engine.head_source
        self._numbers = orders.NodeNumbers()
        self._unsent: list[orders.Order] = []

    @classmethod
    def load(cls, model: Model, capacity: Capacity, threads: int) -> Self:
        """The ranks on this machine share the `threads`. Raises `ModelError`."""
        group = join(model.num_ranks)
        files = str(model.path), model.name, model.dtype, model.fingerprint
        order = orders.Load(*files, orders.describe_setup(model), capacity, threads)
        with group.loading():
            group.broadcast(orders.encode([order]))
            engine = TorchEngine.load(model, capacity, max(threads // group.num_local_ranks, 1))
        return cls(engine, group, model.num_ranks)

    def forward(self, inputs: Sequence[SequenceInput]) -> list[Output]:
        self._unsent.append(orders.Forward(list(map(self._describe, inputs))))
        try:
            self._send()
            return self._engine.forward(inputs)
        except Exception as error:
            # Raising at once would fail a request that can resume on another verifier.
            self._group.fail_together(error)
            raise

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path:
            self._engine.keep(sequence, path)
            self._unsent.append(orders.Keep(sequence, self._numbers.numbers_of(sequence, path)))
            self._numbers.keep_below(sequence, path[-1])

    def rewind(self, sequence: int, length: int) -> int:
        result = self._engine.rewind(sequence, length)
        self._unsent.append(orders.Rewind(sequence, length, result))
        self._numbers.drop(sequence)
        return result

    def fork(self, source: int, target: int, length: int) -> int:
        result = self._engine.fork(source, target, length)
        self._unsent.append(orders.Fork(source, target, length, result))
        return result

    def footprint(self, extents: Sequence[Extent]) -> int:
        return self._engine.footprint(extents)

    def close(self) -> None:
        self._engine.close()
        self.head_source, self._unsent = None, [orders.Close()]
        with suppress(RuntimeError):  # the lifeline reports a lost rank
            self._send()

    def _describe(self, one: SequenceInput) -> orders.Input:
        nodes = self._numbers.describe(one.sequence, one.nodes)
        return orders.Input(one.sequence, list(one.tokens), nodes, one.needs_logits)

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, []
        self._group.broadcast(orders.encode(unsent))
