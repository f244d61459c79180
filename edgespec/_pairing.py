"""Pairing a draft model with the target: the verifier's advice, and how well the two fit."""

import os
import re
from collections.abc import Callable

from edgespec._dial import Address
from edgespec._model import DraftModel
from edgespec._session import Session
from edgespec_engines.catalog import RETRIEVAL
from edgespec_engines.hub import find_cached
from edgespec_protocols.errors import ModelError
from edgespec_protocols.messages import Welcome
from edgespec_protocols.vocabulary import first_difference

Confirm = Callable[[str], bool]
"""Asked whether a model that a server names may be downloaded."""

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:\w[\w.-]{0,63})?", re.ASCII)


async def ask_for_draft(address: Address) -> str:
    session = await Session.open(address, None)
    await session.close()
    return session.target.draft or RETRIEVAL


def describe_pair(model: DraftModel | None, target: Welcome) -> str | None:
    """Return what the user should know, if the two have different tokenizers."""
    if model and (
        difference := first_difference(model.engine.tokenizer.pieces, target.pieces or ())
    ):
        return (
            f"The draft model has another tokenizer: {difference}. Its drafts go through text, "
            "which is as exact, but gains less."
        )
    return None


def check_recommendation(name: str, confirm: Confirm | None) -> None:
    """Raise `ModelError` unless the model may be used. A server gets no say over local files."""
    if not _HUB_ID.fullmatch(name) or os.path.exists(name):
        raise ModelError(
            f"The verifier recommends {name[:200]!r}, which is not a model on the hub. "
            "Name a draft model yourself."
        )
    if not find_cached(name) and not (confirm and confirm(name)):
        raise ModelError(
            f"The verifier recommends {name}, which is not downloaded. "
            "Name it as the draft model to download it."
        )
