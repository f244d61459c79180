"""The tokens that a draft model bothers to score: the frequent ones, and those of the text so far.

That is FR-Spec. It needs no table of frequencies, since BPE numbers its tokens in about that order.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.interface import Tokenizer


class WantedTokens:
    """Those of one reply."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._mask = np.zeros(len(tokenizer.pieces), np.bool_)
        self._mask[: Tuning.NUM_FREQUENT_TOKENS] = True
        self._mask[list(prompt_ids)] = True
        self._mask[[token for token in tokenizer.end_tokens if token < len(self._mask)]] = True
        self._miss_rate = 0.0

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """None stands for all, while the reply keeps bringing others, as in another language."""
        return self._mask if self._miss_rate <= Tuning.MAX_UNWANTED_RATE else None

    def observe(self, tokens: Sequence[int]) -> None:
        """Learn of tokens that have been committed."""
        for token in tokens:
            is_miss = not self._mask[token]
            self._miss_rate += (1 - Tuning.UNWANTED_MEMORY) * (is_miss - self._miss_rate)
            self._mask[token] = True
