"""Whether two models mean the same text by the same token id.

A vocabulary is a table of pieces: the bytes that each id stands for, with special tokens spelled
out. The ids that only pad an output layer have empty pieces.
"""

import hashlib
from collections.abc import Sequence

from edgespec_protocols.errors import PairError


def vocabulary_digest(pieces: Sequence[bytes]) -> bytes:
    """Return a SHA-256 that two vocabularies share if they differ only in padding."""
    digest = hashlib.sha256()
    for token, piece in enumerate(pieces):
        if piece:
            digest.update(token.to_bytes(4, "little") + len(piece).to_bytes(4, "little") + piece)
    return digest.digest()


def check_pair(draft_pieces: Sequence[bytes], target_pieces: Sequence[bytes]) -> None:
    """Raise a `PairError` that names the first id to which the models give different text.

    An id that only one model uses is harmless: it is never drafted, or never accepted.
    """
    for token, (draft, target) in enumerate(zip(draft_pieces, target_pieces, strict=False)):
        if draft and target and draft != target:
            raise PairError(
                f"The draft model does not match the target: token {token} is {_show(draft)} "
                f"to the draft model and {_show(target)} to the target. Choose a draft model "
                "with the target's tokenizer, or none."
            )


def _show(piece: bytes) -> str:
    return repr(piece[:64].decode(errors="backslashreplace"))
