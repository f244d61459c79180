import numpy as np
import pytest

from edgespec_protocols.sampling.mask import TokenMask

FLAGS = np.isin(np.arange(21), [0, 7, 8, 20])


def test_it_holds_just_the_tokens_that_were_flagged():
    mask = TokenMask.pack(FLAGS)
    assert mask.tokens() == [token for token in range(99) if token in mask] == [0, 7, 8, 20]
    assert not mask.is_empty
    assert TokenMask().is_empty
    assert TokenMask.pack([False] * 9).is_empty


@pytest.mark.parametrize("size", [5, 21, 40])
def test_it_applies_to_logits_of_any_length_and_value(size):
    logits = np.resize(np.float32([1.5, np.nan, np.inf, -np.inf, -2]), size)
    expected = np.where(np.isin(np.arange(size), [0, 7, 8, 20]), logits, -np.inf)
    np.testing.assert_array_equal(TokenMask.pack(FLAGS).apply(logits), expected)
