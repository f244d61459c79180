import pytest

from edgespec_engines.interface import reusable_length


@pytest.mark.parametrize("length", [0, 1, 255, 256, 257, 700])
def test_a_cached_prefix_is_reused_up_to_its_first_difference_or_the_last_token(length):
    cached = list(range(1000))
    assert reusable_length(cached, (*cached[:length], -1, *cached[length + 1 :])) == length
    assert reusable_length(cached[:length], tuple(cached)) == length
    assert reusable_length(cached, cached[: length + 1]) == length
