"""What the leader tells its followers: each call that changes an engine, in plain numbers."""

from collections.abc import Sequence
from importlib.metadata import version

import msgspec

from edgespec_engines.backends.torch.parallel.group import device_type
from edgespec_engines.interface import Capacity
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.models.files import Model
from edgespec_protocols.draft.tree import Node, below

ROOT = -1
"""In place of a node's number."""


class _Order(msgspec.Struct, array_like=True, tag=True):
    """The base of all orders."""


class Load(_Order):
    """Load the target, without the head or the draft model that the leader may have beside it."""

    path: str
    name: str
    dtype: Dtype | None
    fingerprint: str
    setup: str
    """As `describe_setup` gives it on the leader."""
    capacity: Capacity
    threads: int


class Input(msgspec.Struct, array_like=True):
    """Of a `SequenceInput`, what bears on the cache and the collectives. Followers pick nothing."""

    sequence: int
    tokens: list[int]
    nodes: list[tuple[int, int]]
    """The number of each one's parent, and its token."""
    needs_logits: bool


class Forward(_Order):
    """`Engine.forward`"""

    inputs: list[Input]


class Keep(_Order):
    """`Engine.keep`"""

    sequence: int
    path: list[int]


class Rewind(_Order):
    """`Engine.rewind`, with what it returned on the leader."""

    sequence: int
    length: int
    result: int


class Fork(_Order):
    """`Engine.fork`, with what it returned on the leader."""

    source: int
    target: int
    length: int
    result: int


class Close(_Order):
    """`Engine.close`"""


Order = Load | Forward | Keep | Rewind | Fork | Close

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(list[Order]).decode


def describe_setup(model: Model) -> str:
    """Return what all ranks must have alike, besides the model's files."""
    releases = (f"{name} {version(name)}" for name in ("edgespec", "torch", "transformers"))
    return ", ".join((str(model.dtype), device_type(), *releases))


class NodeNumbers:
    """Numbers each sequence's cached nodes, parents first. All ranks arrive at the same numbers."""

    def __init__(self) -> None:
        self._numbers: dict[int, dict[Node, int]] = {}

    def describe(self, sequence: int, nodes: Sequence[Node]) -> list[tuple[int, int]]:
        """On the leader: number further nodes, and return them as an `Input` has them."""
        numbers = self._numbers.setdefault(sequence, {})
        for node in nodes:
            numbers[node] = len(numbers)
        return [(numbers.get(one.parent, ROOT) if one.parent else ROOT, one.token) for one in nodes]

    def build(self, sequence: int, described: Sequence[tuple[int, int]]) -> list[Node]:
        """On a follower: make and number the nodes that the leader has described."""
        numbers = self._numbers.setdefault(sequence, {})
        nodes, num_cached, root = list(numbers), len(numbers), Node(token=-1)
        for parent, token in described:
            nodes.append(Node(token, parent=root if parent == ROOT else nodes[parent]))
            numbers[nodes[-1]] = len(numbers)
        return nodes[num_cached:]

    def numbers_of(self, sequence: int, nodes: Sequence[Node]) -> list[int]:
        return [self._numbers[sequence][node] for node in nodes]

    def nodes_of(self, sequence: int, numbers: Sequence[int]) -> list[Node]:
        nodes = list(self._numbers[sequence])
        return [nodes[number] for number in numbers]

    def keep_below(self, sequence: int, end: Node) -> None:
        kept = below(end, self._numbers[sequence])
        self._numbers[sequence] = {node: number for number, node in enumerate(kept)}

    def drop(self, sequence: int) -> None:
        self._numbers.pop(sequence, None)
