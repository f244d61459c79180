"""Telling what a MODEL is from how it is written, and what was meant if that is another way."""

import os
import re
from pathlib import Path

from edgespec_engines.models.files import parts_of
from edgespec_protocols.errors import ModelError

_HUB_ADDRESS = re.compile(
    r"(https?://)?(www\.)?(hf|huggingface)\.co/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(:(?P<quant>[\w.-]+)|/.*/(?P<file>[\w.-]+?)(-\d{5}-of-\d{5})?\.gguf)?",
    re.IGNORECASE,
)
_OLLAMA_NAME = re.compile(r"[\w.-]+:[\w.-]+$|(https?://)?(registry\.)?ollama\.(com|ai)/")


def find_local(model: str) -> Path | None:
    """Return the file or folder that `model` names, or None for a hub id. Raises `ModelError`."""
    path = Path(os.path.expanduser(model))
    if model and os.path.exists(path):
        return parts_of(path)[0]
    if address := _HUB_ADDRESS.match(model):
        quant = address["quant"] or address["file"]
        name = address["repo"] + (f":{quant}" if quant and quant != "latest" else "")
        raise ModelError(f"Name a model on the hub without the hub's address: {name}")
    if _OLLAMA_NAME.match(model):
        raise ModelError(explain_bare_name(model))
    repo = model.partition(":")[0]
    is_path = repo.endswith(".gguf") or repo.startswith((".", "~", "/")) or "\\" in model
    if is_path or model.count("/") > 1:
        raise ModelError(f"There is no file or folder {model!r}. Check the path.")
    return None


def explain_bare_name(model: str) -> str:
    return (
        f"{model!r} is neither a local path nor a model on the Hugging Face hub. Check the path, "
        "or use OWNER/NAME or OWNER/NAME:QUANT, as `edgespec models` lists them. "
        "Ollama's names do not work here."
    )
