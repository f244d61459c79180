import random

import pytest

from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options

END = 0
TEXT = list(range(100, 400))


class Reader:
    def __init__(self, prompt, retrieval=None, **options):
        self.tree, self.retrieval = DraftTree(), retrieval or Retrieval()
        self.retrieval.begin(
            DraftContext(prompt, Options(seed=0, **options), 1000, {END}), self.tree
        )

    def read(self, *tokens):
        self.retrieval.commit(tokens)
        self.tree.commit(*tokens)
        self.retrieval.grow(tuple)
        return self

    def depth_along(self, tokens):
        return len(self.tree.root.follow(tokens))


def test_it_reaches_further_the_longer_a_copy_has_held():
    reader = Reader(TEXT).read(*TEXT[:2])
    assert 0 < reader.depth_along(TEXT[2:]) < 5
    assert reader.read(*TEXT[2:150]).depth_along(TEXT[150:]) > 60
    assert not reader.retrieval.grow(tuple)


@pytest.mark.parametrize(
    ("strange", "resumes_at"), [([7], 51), ([7, 8, 9], 51), ([TEXT[53]], 54), ([7, TEXT[52]], 53)]
)
def test_a_copy_is_picked_up_at_once_after_an_edit(strange, resumes_at):
    assert Reader(TEXT).read(*TEXT[:50], *strange).depth_along(TEXT[resumes_at:]) > 0


def test_a_replacement_is_foreseen_the_second_time():
    source = [*TEXT[:60], 1, *TEXT[60:120], 1, *TEXT[120:]]
    reader = Reader(source).read(*TEXT[:60], 2, *TEXT[60:120])
    assert min(reader.depth_along([name, *TEXT[120:]]) for name in (1, 2)) > 1


def test_it_goes_on_below_another_source_s_guess():
    reader = Reader(TEXT).read(1)
    reader.tree.add(reader.tree.add(reader.tree.root, TEXT[9], 0.9), TEXT[10], 0.9)
    assert reader.retrieval.grow(tuple)
    assert reader.depth_along(TEXT[9:]) > 2


def test_it_stops_at_an_end_token_and_at_the_limit():
    assert (
        Reader([*TEXT[:55], END, *TEXT[55:]])
        .read(*TEXT[:50])
        .depth_along([*TEXT[50:55], END, TEXT[55]])
        == 6
    )
    assert Reader(TEXT, max_tokens=55).read(*TEXT[:50]).depth_along(TEXT[50:]) == 4


def test_its_chances_follow_its_record():
    rng = random.Random(0)
    reader, claimed, hits = Reader(rng.choices(range(1, 6), k=200)), 0, 0
    for index, token in enumerate(rng.choices(range(1, 6), k=1200)):
        hints = reader.tree.root.hints or {}
        claimed += (index > 400) * sum(hints.values())
        hits += (index > 400) * (token in hints)
        reader.read(token)
    assert claimed == pytest.approx(hits, rel=0.2)


@pytest.mark.parametrize(
    ("hint", "claims", "expected"),
    [
        (0.3, {}, [0.3]),
        (0.3, {1: 0.8}, [0.8]),
        (0.3, {2: 0.8}, [0.04, 0.77]),
        (0.99, {1: 0.02, 2: 0.9}, [0.59, 0.38]),
        (0.99, {1: 0.9, 2: 0.05}, [0.97, 0.02]),
    ],
)
def test_hints_and_claims_are_pooled(hint, claims, expected):
    tree = DraftTree()
    tree.hint(tree.root, {1: hint})
    for token, claim in claims.items():
        tree.add(tree.root, token, claim)
    confidences = [one.chance for one in tree.root.children.values()]
    assert confidences == pytest.approx(expected, abs=0.01)
