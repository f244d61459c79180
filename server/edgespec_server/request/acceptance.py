"""The acceptance rule: a draft node is accepted if its token is the one that the target picks."""

from collections.abc import Callable, Iterator, Mapping

from edgespec_protocols.draft.tree import Node


def accept(
    root: Node, rows: Mapping[Node, int], pick: Callable[[int], int]
) -> Iterator[tuple[int, int]]:
    """Follow the target's own picks for as long as a pass has scored them. Yields rows and tokens.

    A draft never proposes a token here. It only decides whether the pass already has a row for
    what follows the target's pick, so any prefix of the result is a plain reply's too.
    """
    node: Node | None = root
    while node is not None and node in rows:
        token = pick(rows[node])
        yield rows[node], token
        node = node.children.get(token)
