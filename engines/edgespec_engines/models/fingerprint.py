"""Telling one model from another by its files, wherever they lie and whatever they are called."""

import hashlib
from pathlib import Path

from edgespec_engines.models.files import parts_of
from edgespec_protocols.errors import ModelError

# Hashing all weights would take minutes. Even a fine-tune of a tenth of them meets many samples.
_NUM_SAMPLES = 256
_SAMPLE_BYTES = 4096
_FILES = ("config.json", "tokenizer.json", "model*.safetensors")


def fingerprint(source: Path, precision: str) -> str:
    """Hash a model folder or a GGUF file, with the precision that it is run in."""
    digest = hashlib.sha256(precision.encode())
    in_folder = (path for pattern in _FILES for path in sorted(source.glob(pattern)))
    try:
        for path in in_folder if source.is_dir() else parts_of(source):
            size = path.stat().st_size
            digest.update(size.to_bytes(8, "little"))
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    return digest.hexdigest()[:32]
