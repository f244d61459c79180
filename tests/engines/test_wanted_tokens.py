from types import SimpleNamespace

import numpy as np

from edgespec_engines.draft.tuning import ModelTuning
from edgespec_engines.draft.wanted_tokens import WantedTokens
from edgespec_engines.loading import prepare
from edgespec_protocols.wire.messages import ChatMessage
from tests.harness import converse, make_drafter, make_verifier, plain_reply

RARE = ModelTuning.NUM_FREQUENT_TOKENS
TOKENIZER = SimpleNamespace(pieces=[b""] * (RARE + 100), end_tokens={RARE + 99})


def test_the_frequent_tokens_are_wanted_with_the_text_s_own_and_the_end():
    wanted = WantedTokens(TOKENIZER, [7, RARE + 1])
    wanted.observe([RARE + 2, 8])
    assert np.flatnonzero(wanted.mask).tolist() == [*range(RARE), RARE + 1, RARE + 2, RARE + 99]


def test_all_are_wanted_while_the_reply_keeps_bringing_rare_ones():
    wanted = WantedTokens(TOKENIZER, [])
    wanted.observe(range(RARE, RARE + 6))
    assert wanted.mask is None
    wanted.observe([RARE, 1] * 20)
    assert wanted.mask is not None


def test_a_reply_of_rare_tokens_is_drafted_and_unchanged(open_engine, target_folder, monkeypatch):
    monkeypatch.setattr(ModelTuning, "NUM_FREQUENT_TOKENS", 1)
    target, draft = (open_engine(prepare(str(target_folder), "f32", engine="cpu")) for _ in "td")
    masks, forward = [], draft.forward
    draft.forward = lambda inputs: masks.append(inputs[0].wanted_tokens) or forward(inputs)
    chat, options = [ChatMessage("user", "Hi")], {"temperature": 1, "max_tokens": 30}
    verifier, drafter = make_verifier(target), make_drafter(draft)
    transcript = converse(verifier, drafter, chat, proposals_per_pass=3, **options)
    assert transcript.tokens == plain_reply(target, chat, **options)
    assert transcript.num_accepted > 10
    assert {mask is None for mask in masks} == {False, True}
