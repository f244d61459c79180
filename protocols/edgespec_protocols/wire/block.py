"""A draft block: a piece of draft tree, as it travels.

A block names no earlier block. It hangs below a position of the reply and spells out the whole path
to each of its nodes, so blocks may be late, repeated or dropped without harm to the next.
"""

import struct
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

from edgespec_protocols.errors import ProtocolError

MAX_BLOCK_NODES = 255

_HEADER = struct.Struct("<IB")  # position, bytes per token id
_NODE_BY_WIDTH = {2: struct.Struct("<BBH"), 4: struct.Struct("<BBI")}


class BlockNode(NamedTuple):
    """One guess in a block."""

    parent: int
    """0 for the block's root, else the number of an earlier node, counted from 1."""
    token: int
    chance: float
    """The chance that the target picks this token, given that it picked the parent."""


@dataclass(frozen=True, slots=True)
class Block:
    """Draft nodes that travel together, with the place in the reply where they hang."""

    position: int
    """How many tokens of the reply precede the children of the block's root."""
    nodes: tuple[BlockNode, ...]

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_BLOCK_NODES:
            raise ProtocolError(f"A draft block may hold at most {MAX_BLOCK_NODES} nodes.")
        for index, node in enumerate(self.nodes):
            if not 0 <= node.parent <= index:
                raise ProtocolError(f"Node {index + 1} of a draft block precedes its parent.")

    def pack(self) -> bytes:
        width = 2 if all(node.token < 2**16 for node in self.nodes) else 4
        pack = _NODE_BY_WIDTH[width].pack
        return _HEADER.pack(self.position, width) + b"".join(
            pack(parent, round(chance * 255), token) for parent, token, chance in self.nodes
        )

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Read a packed block, or raise `ProtocolError`."""
        try:
            position, width = _HEADER.unpack_from(data)
            rows = _NODE_BY_WIDTH[width].iter_unpack(data[_HEADER.size :])
        except (struct.error, KeyError):
            raise ProtocolError("A draft block is cut short or has a bad token width.") from None
        nodes = (BlockNode(parent, token, level / 255) for parent, level, token in rows)
        return cls(position, tuple(islice(nodes, MAX_BLOCK_NODES + 1)))
