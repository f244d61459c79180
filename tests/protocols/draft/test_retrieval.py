import random

import pytest

from edgespec_protocols.draft.matching import Match, Matcher
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import Demand, DraftContext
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
        old_root = self.tree.root
        self.tree.commit(*tokens)
        self.retrieval.update(old_root, tokens)
        self.retrieval.propose(Demand())
        return self

    def depth_along(self, tokens):
        return len(self.tree.root.follow(tokens))


def test_the_prompt_is_searched_as_if_it_had_been_indexed():
    rng = random.Random(0)
    tokens = rng.choices(range(4), k=60)
    for split in range(len(tokens)):
        searched, indexed = Matcher(tokens[:split]), Matcher([])
        for token in tokens[:split]:
            indexed.append(token)
        for token in range(4):
            fresh = Match(indexed.match.tail)
            assert searched.advance(fresh, token) == indexed.advance(fresh, token)


def test_it_reaches_further_the_longer_a_copy_has_held():
    reader = Reader(TEXT).read(*TEXT[:2])
    assert reader.depth_along(TEXT[2:]) == 6
    assert reader.read(*TEXT[2:150]).depth_along(TEXT[150:]) > 60
    assert not reader.retrieval.propose(Demand())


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
    assert reader.retrieval.propose(Demand())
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
    reader, stated, hits = Reader(rng.choices(range(1, 6), k=200)), 0, 0
    for index, token in enumerate(rng.choices(range(1, 6), k=1200)):
        chances = reader.tree.root.guesses.get(reader.retrieval, {})
        stated += (index > 400) * sum(chances.values())
        hits += (index > 400) * (token in chances)
        reader.read(token)
    assert stated == pytest.approx(hits, rel=0.2)
