"""Reading the settings in a model folder."""

import json
from pathlib import Path
from typing import Any

from edgespec_engines.models.config.architecture import Config, language_model
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.options import usable_defaults


def check_folder(folder: Path) -> None:
    if not (folder / "config.json").exists() or not any(folder.glob("model*.safetensors")):
        raise ModelError(
            f"{folder} is not a model folder: it needs config.json and model.safetensors. "
            "For a GGUF model, give the file itself."
        )


def read_json(path: Path) -> dict[str, Any]:
    """Return the settings in a file, or none if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f"{path} is damaged or incomplete ({error}). Correct it, or download the model again."
        ) from None


def read_config(folder: Path) -> Config:
    """Return the config of the folder's language model."""
    return language_model(read_json(folder / "config.json"))


def read_sampling(folder: Path) -> dict[str, float]:
    """Return the sampling options that the model's makers recommend."""
    return usable_defaults(read_json(folder / "generation_config.json"))


def end_tokens(folder: Path, config: dict[str, Any], tokenizer_eos: int | None) -> set[int]:
    generation = read_json(folder / "generation_config.json")
    named = generation.get("eos_token_id", config.get("eos_token_id"))
    tokens = [*named, tokenizer_eos] if isinstance(named, list) else [named, tokenizer_eos]
    return {token for token in tokens if token is not None}


def read_templates(folder: Path) -> dict[str, str]:
    """Return the chat templates by name, such as "default" and "tool_use"."""
    # Some multimodal checkpoints have it only in the second file, which is their processor's.
    settings = (
        read_json(folder / name) for name in ("tokenizer_config.json", "chat_template.json")
    )
    listed: Any = next(filter(None, (one.get("chat_template") for one in settings)), [])
    entries = listed if isinstance(listed, list) else [{"name": "default", "template": listed}]
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    return {entry["name"]: entry["template"] for entry in entries} | {
        name: path.read_text(encoding="utf-8") for name, path in files.items() if path.exists()
    }
