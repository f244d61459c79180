"""How much memory a KV cache may take, if nobody has said."""

from contextlib import suppress
from pathlib import Path

import psutil

from edgespec_engines.models.catalog import DEFAULT_CONTEXT_LENGTH

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_RAM_SHARE = 0.25  # the machine has other work, and a laptop's user most of all
_CARD_SHARE = 0.9
_MIN_CARD_RESERVE_BYTES = 2 * 2**30  # for a pass's activations and logits, and for its graphs


def spare_ram_tokens(token_bytes: int) -> int:
    """Ask once the weights are loaded. RAM is taken only as it is used, so there is a floor."""
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no such file, or a limit of "max"
        limit = int(_CONTAINER_LIMIT.read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(int(_RAM_SHARE * available) // max(token_bytes, 1), DEFAULT_CONTEXT_LENGTH)


def spare_card_tokens(token_bytes: int, free_bytes: int) -> int:
    spare_bytes = min(int(_CARD_SHARE * free_bytes), free_bytes - _MIN_CARD_RESERVE_BYTES)
    return max(spare_bytes, 0) // max(token_bytes, 1)
