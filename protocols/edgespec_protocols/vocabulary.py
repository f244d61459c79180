"""Whether two models mean the same text by the same token id.

A vocabulary is a table of pieces: the bytes that each id stands for, with special tokens spelled
out. The ids that only pad an output layer have empty pieces.
"""

import hashlib
from collections.abc import Sequence


def vocabulary_digest(pieces: Sequence[bytes]) -> bytes:
    """Return a SHA-256 that two vocabularies share if they differ only in padding."""
    digest = hashlib.sha256()
    for token, piece in enumerate(pieces):
        if piece:
            digest.update(token.to_bytes(4, "little") + len(piece).to_bytes(4, "little") + piece)
    return digest.digest()


def first_difference(draft_pieces: Sequence[bytes], target_pieces: Sequence[bytes]) -> str | None:
    """Name the first id to which the models give different text, if there is one.

    An id that only one model uses is harmless: it is never drafted, or never accepted.
    """
    for token, (draft, target) in enumerate(zip(draft_pieces, target_pieces, strict=False)):
        if draft and target and draft != target:
            return (
                f"token {token} is {_show(draft)} to the draft model "
                f"and {_show(target)} to the target"
            )
    return None


def _show(piece: bytes) -> str:
    return repr(piece[:64].decode(errors="backslashreplace"))
