"""What each rank but the leader does: it takes orders, until the leader ends its process."""

import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from edgespec_engines.backends.torch.engine import TorchEngine
from edgespec_engines.backends.torch.parallel import orders
from edgespec_engines.backends.torch.parallel.group import Group, describe, join
from edgespec_engines.interface import Engine, SequenceInput
from edgespec_engines.models.files import Model
from edgespec_protocols.errors import ModelError

# Most failures are the leader's too, or come of a lost rank. The leader then has the better words.
_GRACE_S = 2


def follow(
    num_ranks: int, prepare: Callable[[], Model] | None = None, threads: int | None = None
) -> NoReturn:
    """Without `prepare` and `threads`, it has the leader's files and as many threads."""
    group = join(num_ranks)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: group.lifeline.ask_to_stop())
    if hasattr(signal, "SIGHUP"):  # which has the leader reload its certificate
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def work() -> None:
        try:
            Follower(group, num_ranks, prepare() if prepare else None, threads).run()
        except Exception as error:
            time.sleep(_GRACE_S)
            group.lifeline.fail(describe(error))

    # Python handles signals on the main thread alone, and not while that is in a collective.
    threading.Thread(target=work, name="follower").start()
    while True:
        time.sleep(1)


class Follower:
    """Keeps its share of the model and of the cache in step with the leader's."""

    _engine: Engine

    def __init__(
        self, group: Group, num_ranks: int, own_model: Model | None, threads: int | None
    ) -> None:
        self._group, self._num_ranks = group, num_ranks
        self._own_model, self._threads = own_model, threads
        self._numbers = orders.NodeNumbers()

    def run(self) -> NoReturn:
        while True:
            for order in orders.decode(self._group.broadcast()):
                self._obey(order)

    def _obey(self, order: orders.Order) -> None:
        match order:
            case orders.Load():
                self._load(order)
            case orders.Forward(inputs):
                self._forward(inputs)
            case orders.Keep(sequence, numbers):
                path = self._numbers.nodes_of(sequence, numbers)
                self._engine.keep(sequence, path)
                self._numbers.keep_below(sequence, path[-1])
                path[-1].parent = None  # it is the root now
            case orders.Rewind(sequence, length, result):
                _check_length(self._engine.rewind(sequence, length), result)
                self._numbers.drop(sequence)
            case orders.Fork(source, target, length, result):
                _check_length(self._engine.fork(source, target, length), result)
            case orders.Close():
                self._engine.close()
                self._numbers = orders.NodeNumbers()

    def _load(self, order: orders.Load) -> None:
        files = Path(order.path), order.name, order.dtype, order.fingerprint
        model = self._own_model or Model("torch", *files, num_ranks=self._num_ranks)
        if (setup := orders.describe_setup(model)) != order.setup:
            raise ModelError(f"It has {setup}, and rank 0 has {order.setup}. Set all up alike.")
        if model.fingerprint != order.fingerprint:
            raise ModelError(
                f"Its {model.name} is not the {order.name} of rank 0. Give all the same files."
            )
        threads = max((self._threads or order.threads) // self._group.num_local_ranks, 1)
        with self._group.loading():
            self._engine = TorchEngine.load(model, order.capacity, threads)

    def _forward(self, described: list[orders.Input]) -> None:
        build = self._numbers.build
        inputs = [
            SequenceInput(
                one.sequence, one.tokens, build(one.sequence, one.nodes), one.needs_logits
            )
            for one in described
        ]
        try:
            self._engine.forward(inputs)
        except Exception as error:
            self._group.fail_together(error)  # and the leader will rewind the sequences


def _check_length(length: int, expected: int) -> None:
    if length != expected:
        raise ModelError(
            f"Its cache has kept {length} tokens of a sequence, and that of rank 0 {expected}."
        )
