"""What leaves a card, and how often the host waits for it. Here the CPU plays the card."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from edgespec_engines.backends.torch import picking
from edgespec_engines.backends.torch.picking import pick_on_device
from edgespec_engines.interface import SequenceInput
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.messages import Commit
from tests import tiny
from tests.harness import chain, converse, make_drafter, make_timeless_verifier, submit
from tests.protocols.sampling import plain_rule

OPTIONS = {"top_p": 0.9, "repetition_penalty": 1.2, "regex": "([a-m][n-z] [0-9]){4}"}
READS = {"tolist", "numpy", "item", "__bool__", "__int__", "__float__", "__index__", "__array__"}


class Card(TorchFunctionMode):
    """Notes how many numbers the host reads of each tensor, and the widest row that is sorted."""

    def __init__(self):
        super().__init__()
        self.reads, self.widest_sort = [], 0

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function.__name__ in READS:
            self.reads.append(args[0].numel())
        if function.__name__ == "sort":
            self.widest_sort = max(self.widest_sort, args[0].shape[-1])
        return function(*args, **kwargs or {})


def put_on_card(engine):
    """Returns the number of rows of each pass."""
    forward, sizes = engine.forward, []

    def on_card(inputs):
        logits = np.vstack([output.logits for output in forward(inputs)])
        sizes.append(len(logits))
        return pick_on_device(inputs, torch.from_numpy(logits))

    engine.forward = on_card
    return sizes


def reported(transcript):
    return [one for commit in transcript.of(Commit) for one in commit.logprobs]


@pytest.mark.parametrize("sources", [(), ("retrieval", "recycling", "model")])
def test_no_row_leaves_for_a_grammar_log_probabilities_or_a_draft_model(
    verifier, open_engine, draft_path, sources, monkeypatch
):
    monkeypatch.delattr(picking._DeviceOutput, "logits")
    plain = converse(verifier, **OPTIONS, logprobs=3)
    target, own, device = verifier.engine, open_engine(draft_path), open_engine(draft_path)
    verifier.forget()
    sizes = [put_on_card(engine) for engine in (target, own, device)]
    on_card = make_timeless_verifier(target, sources, own)
    with Card() as card:
        drafted = converse(on_card, make_drafter(device), **OPTIONS, logprobs=3)
    assert (drafted.tokens, drafted.num_accepted > 0) == (plain.tokens, True)
    for ours, expected in zip(reported(drafted), reported(plain), strict=True):
        assert ours.logprob == pytest.approx(expected.logprob, abs=1e-4)
    assert sum(card.reads) < sum(map(sum, sizes)) * tiny.VOCAB_SIZE / 4


def test_requests_with_a_grammar_wait_for_the_card_together(verifier):
    seeds = range(verifier.engine.capacity.max_sequences)
    truths = [converse(verifier, **OPTIONS, seed=seed).tokens for seed in seeds]
    verifier.forget()
    sizes = put_on_card(verifier.engine)
    on_card = make_timeless_verifier(verifier.engine, ["retrieval"])
    requests, transcripts = zip(*(submit(on_card, **OPTIONS, seed=s) for s in seeds), strict=True)
    with Card() as card:
        while on_card.step():
            for request, truth in zip(requests, truths, strict=True):
                length = len(request.tree.committed)
                request.receive(chain(length, truth[length : length + 3]))
    assert [one.tokens for one in transcripts] == truths
    assert all(one.num_accepted > 4 for one in transcripts)
    assert len(card.reads) <= 2 * len(sizes)


def test_top_p_sorts_whole_rows_only_once_a_flat_one_is_asked_for():
    rng, size, tree = np.random.default_rng(0), 5000, DraftTree()
    logits = np.array(
        [plain_rule.random_row(rng, kind, size) for kind in ("peaked", "flat", "flat")]
    )
    sampler = Sampler(Options(seed=0, top_p=0.9), [])
    nodes = [tree.add(tree.root, token, 0.5) for token in (1, 2)]
    with Card() as card:
        (output,) = pick_on_device(
            [SequenceInput(0, [0], nodes, sampler=sampler)], torch.tensor(logits)
        )
        assert output.pick(0) == sampler.pick(logits[0], [])
        assert 0 < card.widest_sort < size
        num_reads = len(card.reads)
        assert [output.pick(row) for row in (1, 2)] == [
            sampler.pick(logits[r], [r]) for r in (1, 2)
        ]
    assert (card.widest_sort, len(card.reads)) == (size, num_reads + 1)
