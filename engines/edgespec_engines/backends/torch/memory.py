"""The memory of torch's devices, as the KV cache needs it."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from edgespec_engines.backends.torch.parallel.group import count_ranks_here
from edgespec_engines.machine.memory import spare_card_tokens, spare_ram_tokens


class TensorMemory(NamedTuple):
    """A `Memory`."""

    device: torch.device
    dtype: torch.dtype

    @torch.inference_mode(mode=False)  # or it could be written only in that mode
    def new_cache(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def array(self, values: NDArray[Any]) -> Tensor:
        return torch.as_tensor(values, device=self.device)


def count_affordable(token_bytes: Counter[str], state_bytes: Counter[str]) -> int:
    """Return the tokens of cache that every device has room for. Both go by its name."""
    return min(
        spare_card_tokens(size, _free_bytes(device, state_bytes[device]))
        if device.startswith("cuda")
        else spare_ram_tokens(size * count_ranks_here())
        for device, size in token_bytes.items()
    )


def _free_bytes(card: str, state_bytes: int) -> int:
    """States get at most half. Only a full batch needs all, and a small card holds none."""
    torch.cuda.empty_cache()  # of what loading has left
    free_bytes = torch.cuda.mem_get_info(card)[0]
    return free_bytes - min(state_bytes, free_bytes // 2)
