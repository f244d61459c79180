"""The pool's accounting, on a stand-in model whose slots hold a hash of the text up to them."""

import random
from collections import Counter

import numpy as np
import pytest

from edgespec_engines.heads.arrays import NumpyArrays
from edgespec_engines.interface import Capacity, Extent, SequenceInput
from edgespec_engines.kv.budget import fit_capacity
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups, Stage
from edgespec_engines.kv.pages import NO_PAGE, PAGE_SLOTS
from edgespec_engines.states.cache import StateCache
from edgespec_protocols.draft.tree import DraftTree
from tests.engines.test_engine import grow, tokens_of
from tests.harness import count_used_pages

MEMORY, END, WINDOW = NumpyArrays(), 0, 40
FULL = [Stage(MEMORY, num_layers=2, width=1)]
WINDOWED = [Stage(MEMORY, num_layers=3, width=1, window=WINDOW)]
MIXED = [Stage(MEMORY, num_layers=1, width=2), *WINDOWED]


def hashes(tokens):
    return np.cumsum(np.arange(1, len(tokens) + 1) * tokens) % 2**20


class Checked(KVCache):
    """Each pass fills its slots, and checks all that its rows can see."""

    def __init__(self, stages, cache_tokens=4000):
        capacity = Capacity(cache_tokens, cache_tokens, 8, max_nodes=40, max_batch=64)
        super().__init__(Groups(stages), capacity, StateCache([], [END]))

    def run(self, sequence, trunk, nodes=()):
        """Bring a sequence up to `trunk`."""
        start = self.sequences[sequence].trunk_length if sequence in self.sequences else 0
        layout = self.extend([SequenceInput(sequence, trunk[start:], nodes)])
        held, values = self.sequences[sequence], hashes(trunk)
        values = np.array([*values, *(hashes(trunk + tokens_of(one))[-1] for one in held.nodes)])
        for number, stage in enumerate(self.storage.groups.stages):
            for layer in range(stage.num_layers):
                array, group = self.storage.layer(number, layer)
                own = values + 7 * number + layer
                pages, places = self.storage.split(number, layout.locate_rows(group))
                array[pages, 0, places] = own[-len(pages) :, None]
                seen = range(max(start - stage.window + 1, 0) if stage.window else 0, len(own))
                pages, places = self.storage.split(number, held.tables[group].locate(seen))
                assert NO_PAGE not in pages
                assert array[pages, 0, places, -1].tolist() == own[seen.start :].tolist()

    def prefill(self, sequence, trunk):
        start = self.sequences[sequence].trunk_length if sequence in self.sequences else 0
        for end in (*range(start + 64, len(trunk), 64), len(trunk)):
            self.run(sequence, trunk[:end])

    def extents(self):
        return [Extent(n, one.trunk_length, one.trunk_length) for n, one in self.sequences.items()]


@pytest.mark.parametrize("stages", [FULL, WINDOWED, MIXED], ids=["full", "windowed", "mixed"])
@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_footprint_admits_fits_and_stays_right(stages, seed):
    cache, rng = Checked(stages, cache_tokens=700), random.Random(seed)
    trunks, done = {number: [] for number in range(5)}, Counter()
    for _ in range(300):
        number, other, action = *rng.sample(range(5), 2), rng.random()
        if action < 0.15:
            length = rng.randint(0, len(trunks[number]))
            del trunks[number][cache.rewind(number, length) :]
        elif action < 0.3:
            cache.rewind(number, 0)
            length = max(len(trunks[other]) - rng.randint(0, 60), 0)
            trunks[number] = trunks[other][: cache.fork(other, number, length)]
            done["fork"] += bool(trunks[number])
        else:
            longer = trunks[number] + rng.choices(range(50), k=rng.choice([1, 1, 20, 64]))
            others = [extent for extent in cache.extents() if extent.sequence != number]
            if cache.footprint([*others, Extent(number, len(trunks[number]), len(longer))]) > 700:
                done["refusal"] += 1
                trunks[other] = trunks[other][: cache.rewind(other, 0)]
                continue
            cache.run(number, longer, grow(tree := DraftTree(), 30, rng))
            for _ in range(2):  # as a draft model keeps one path after another
                if tree.num_nodes:
                    cache.keep(number, path := rng.choice(tree.root.descendants()).path())
                    longer += [node.token for node in path]
                    tree.commit(*(node.token for node in path))
            trunks[number] = longer[: cache.rewind(number, len(longer))]
    assert min(done["fork"], done["refusal"]) > 0
    cache.clear()
    assert count_used_pages(cache.pool) == 0


def test_a_common_prefix_is_stored_and_counted_once():
    cache, prefix = Checked(FULL), [5] * 2000
    cache.prefill(0, prefix)
    for number in range(1, 8):
        assert cache.fork(0, number, 2000) == 2000
        cache.run(number, [*prefix, number])
    assert count_used_pages(cache.pool) == 2000 // PAGE_SLOTS + 8
    assert 2000 < cache.footprint(cache.extents()) < 2000 + 8 * 2 * PAGE_SLOTS


def test_a_window_keeps_what_it_sees_and_the_ends_of_messages():
    cache = Checked(WINDOWED)
    chat = [*[1] * 1500, END, *[2] * 700, END, *[3] * 700, END, *[4] * 600]
    cache.prefill(0, chat)
    assert count_used_pages(cache.pool) * PAGE_SLOTS < 600
    for end in (1501, 2202, 2903):
        assert cache.fork(0, 1, end + 3) >= end
        cache.prefill(1, [*chat[: end + 3], 9, 9])
        cache.rewind(1, 0)
    assert cache.fork(0, 1, 1000) == 0
    assert cache.rewind(0, len(chat) - 20) == len(chat) - 20


def test_layers_are_dealt_out_so_that_pages_are_of_one_size():
    like_gemma = Groups([Stage(MEMORY, 52, 16, window=1024), Stage(MEMORY, 10, 16)])
    assert like_gemma.windows == [*[1024] * 6, None]
    assert like_gemma.page_sizes == {MEMORY: 10 * 16 * PAGE_SLOTS}
    assert len({like_gemma.find(0, layer) for layer in range(52)}) == 52


def test_a_head_splits_no_group():
    stages = [Stage(MEMORY, 12, 16, window=128), Stage(MEMORY, 12, 16)]
    assert Groups([*stages, Stage(NumpyArrays(), 1, 60)]).windows == [128, None]


@pytest.mark.parametrize(
    ("context", "cache_tokens", "affordable", "expected"),
    [
        (0, 0, 500_000, (131_072, 500_000)),
        (0, 0, 50_000, (50_000, 50_000)),
        (0, 0, 10**9, (131_072, 8 * 131_072)),
        (65_536, 0, 50_000, (65_536, 65_536)),
        (4096, 0, 20_000, (4096, 20_000)),
        (0, 9000, 50_000, (9000, 9000)),
        (65_536, 9000, 50_000, (9000, 9000)),
    ],
)
def test_what_is_not_stated_goes_by_the_memory(context, cache_tokens, affordable, expected):
    asked = Capacity(context, cache_tokens, 8, 16, 64, goes_by_memory=True)
    fitted = fit_capacity(asked, Groups(FULL), 131_072, affordable)
    assert (fitted.context_length, fitted.cache_tokens) == expected


def test_with_windows_a_context_longer_than_the_cache_fits():
    fitted = fit_capacity(Capacity(0, 1000, 8, 40, 64), Groups(MIXED), 131_072, 0)
    assert fitted.context_length > 1300
    cache, chat = Checked(MIXED, 1000), ([1] * 150 + [END]) * 20
    for end in range(64, fitted.context_length, 64):
        assert cache.footprint([Extent(0, end - 64, fitted.context_length)]) <= 1000
        cache.run(0, chat[:end])
