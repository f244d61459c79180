"""Pairing a draft model with the target: the verifier's advice, and how well the two fit."""

import logging
import os
import re
from collections.abc import Callable

from edgespec._network.connection import Connection
from edgespec._network.dial import Address
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.machine.installed import MissingEngineError, how_to_install, is_installed
from edgespec_engines.models.catalog import PAIRS
from edgespec_engines.models.engine_choice import can_run
from edgespec_engines.models.hub import find_cached
from edgespec_protocols.errors import ModelError
from edgespec_protocols.vocabulary import first_difference
from edgespec_protocols.wire.messages import Welcome

logger = logging.getLogger("edgespec")

Confirm = Callable[[str], bool]
"""Asked whether a model that a server names may be downloaded."""

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:\w[\w.-]{0,63})?", re.ASCII)


async def greet(address: Address, model: DraftModel | None = None) -> Welcome:
    """Connect just to hear what the verifier serves, with its vocabulary if `model`'s differs."""
    digest = model.engine.tokenizer.digest if model else None
    connection = await Connection.open(address, digest, session_id=None)
    await connection.close()
    return connection.target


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


def follow_advice(name: str, confirm: Confirm | None, *, is_embedded: bool) -> str:
    """Return the draft model to load for the one that a verifier names, or raise `ModelError`.

    A server gets no say over local files, and none over downloads without consent.
    """
    if not is_embedded and (not _HUB_ID.fullmatch(name) or os.path.exists(name)):
        raise ModelError(
            f"The verifier recommends {name[:200]!r}, which is not a model on the hub. "
            "Name a draft model yourself."
        )
    if (form := runnable_form(name)) is None:
        raise MissingEngineError(f"The recommended {name}", "llama")
    if form != name and not is_installed("llama"):
        logger.warning(
            "%s stands in for %s, which needs the llama engine. %s",
            *(form, name, how_to_install("llama")),
        )
    if not (is_embedded or find_cached(form) or (confirm and confirm(form))):
        raise ModelError(
            f"The verifier recommends {form}, which is not downloaded. "
            "Name it as the draft model to download it."
        )
    return form


def runnable_form(name: str) -> str | None:
    """Return a hub model, or if it is GGUF and cannot run here as it is, its safetensors."""
    twins = (one for one in PAIRS if one.draft == name and can_run(one.draft_family))
    twin = next((pair.draft_safetensors for pair in twins), None) if ":" in name else None
    if ":" in name and not is_installed("llama"):
        return twin
    # Installing llama.cpp must not take away a drafter that worked without it.
    return twin if twin and find_cached(twin) and not find_cached(name) else name
