from typing import NamedTuple

import pytest

from edgespec_protocols.draft.pooling import pool


class Guesser(NamedTuple):
    name: str
    trust: float


MODEL, HEAD, RETRIEVAL = Guesser("model", 1), Guesser("head", 0.5), Guesser("retrieval", 0)


@pytest.mark.parametrize(
    ("guesses", "expected"),
    [
        ({RETRIEVAL: {1: 0.3}}, {1: 0.3}),
        ({RETRIEVAL: {1: 0.3}, MODEL: {}}, {1: 0.3}),
        ({RETRIEVAL: {1: 0.3}, MODEL: {1: 0.8}}, {1: 0.8}),
        ({RETRIEVAL: {1: 0.3}, MODEL: {2: 0.8}}, {1: 0.06, 2: 0.8}),
        ({RETRIEVAL: {1: 0.5}, MODEL: {2: 0.1}}, {1: 0.45, 2: 0.1}),
        ({RETRIEVAL: {1: 0.99}, MODEL: {1: 0.02, 2: 0.9}}, {1: 0.59, 2: 0.41}),
        ({RETRIEVAL: {1: 0.99}, MODEL: {1: 0.9, 2: 0.05}}, {1: 0.97, 2: 0.03}),
        ({HEAD: {1: 0.9}, MODEL: {2: 0.6}}, {1: 0.45, 2: 0.55}),
        ({HEAD: {1: 0.2, 2: 0.3}, RETRIEVAL: {1: 0.6}}, {1: 0.6, 2: 0.3}),
    ],
    ids=[
        "one source stands",
        "a silent lead casts no doubt",
        "a weak guess lowers nothing",
        "the lead doubts what it left out",
        "but only as far as it is sure of others",
        "a sure guess outweighs the lead",
        "agreement raises",
        "a trusted source keeps its share",
        "with no lead the highest stands",
    ],
)
def test_chances_are_pooled_in_whatever_order_the_sources_spoke(guesses, expected):
    assert pool(guesses) == pytest.approx(expected, abs=0.01)
    assert pool(dict(reversed(guesses.items()))) == pool(guesses)
