"""SmolLM2-135M-Instruct from the hub, against transformers."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from edgespec import Client, ModelError
from edgespec._runtime.embedded_verifier import EmbeddedVerifier
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.messages import ChatMessage, Started
from tests.harness import converse, make_drafter, make_verifier, perfect, plain_reply

pytestmark = pytest.mark.real_model

TEXTS = [
    "What is 1234 * 56.7?",
    "def f(x):\n\treturn  x**2   # squared\n\n\n",
    "Übersetze: «ça va?» 你好，世界 🙂👩‍👩‍👧",  # noqa: RUF001
    "  I'LL say it's   1st, 22nd\r\n  3 ",
]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    # This follows the model's tokenizer.json. AutoTokenizer would drop its step that splits digits.
    return PreTrainedTokenizerFast.from_pretrained(DEFAULT_DRAFT)


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(DEFAULT_DRAFT, dtype=torch.float32)


def test_prompt_ids_equal_those_of_the_model_s_own_template(open_engine, tokenizer):
    ours = open_engine(prepare(DEFAULT_DRAFT, is_draft=True)).tokenizer
    on_torch = FolderTokenizer(prepare(DEFAULT_DRAFT, engine="torch").path)
    assert (on_torch.digest, on_torch.end_tokens) == (ours.digest, ours.end_tokens)
    for text in TEXTS:
        for roles in (["user"], ["system", "user", "assistant", "user"]):
            chat = [{"role": role, "content": text} for role in roles]
            expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            messages = [ChatMessage(**turn) for turn in chat]
            assert ours.encode_chat(messages) == on_torch.encode_chat(messages) == expected


@pytest.mark.parametrize("engine", ["llama", "torch"])
def test_a_drafted_reply_has_transformers_greedy_tokens(tokenizer, reference, engine):
    chat, num_accepted = [], 0
    with Client(model=DEFAULT_DRAFT, engine=engine, dtype="f32") as client:
        for text in (
            "What is the capital of France?",
            "Write a Python function that adds numbers.",
        ):
            chat.append({"role": "user", "content": text})
            reply = client.chat(chat, temperature=0, max_tokens=20)
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            output = reference.generate(**inputs, max_new_tokens=20, do_sample=False)
            expected = output[0, reply.stats.prompt_tokens :].tolist()
            assert reply.token_ids == expected
            assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
            chat.append({"role": "assistant", "content": reply.text})
            num_accepted += reply.stats.accepted_tokens
    assert reply.stats.cached_tokens > 40
    assert num_accepted > 0


@pytest.mark.parametrize(("dtype", "temperature"), [("f32", 0), ("f32", 0.8), ("q8", 0.8)])
def test_the_cpu_engine_verifies_drafts_that_are_partly_wrong(
    open_engine, reference, dtype, temperature
):
    import torch

    target = open_engine(prepare(DEFAULT_DRAFT, dtype, engine="cpu"))
    chat = [ChatMessage("user", "Why is the sky blue?")]
    options = {"temperature": temperature, "max_tokens": 20}
    truth = plain_reply(target, chat, **options)
    # The model's best guess is nearly always right, and it is the others in its trees that fail.
    model = make_drafter(open_engine(prepare(DEFAULT_DRAFT, "q8", engine="cpu")))
    every_fourth_wrong = perfect([token ^ (at % 4 == 3) for at, token in enumerate(truth)])
    for drafter in (model, every_fourth_wrong):
        transcript = converse(make_verifier(target), drafter, chat, proposals_per_pass=3, **options)
        assert transcript.tokens == truth
        assert 5 < transcript.num_accepted < transcript.num_drafted - 5

    if dtype == "f32":  # 8 bits, which the embedded verifier uses, make another model of it
        prompt_ids = transcript.of(Started)[0].prompt_ids
        with torch.no_grad():
            logits = reference(torch.tensor([[*prompt_ids, *truth[:-1]]])).logits[0]
        sampler = Sampler(Options(seed=0, **options), prompt_ids)
        rows = logits[len(prompt_ids) - 1 :].numpy()
        assert truth == [sampler.pick(row, truth[:at]) for at, row in enumerate(rows)]


def test_by_default_the_embedded_verifier_is_offered_the_draft_model(monkeypatch):
    spy = Mock(side_effect=ModelError("far enough"))
    monkeypatch.setattr(EmbeddedVerifier, "__init__", spy)
    for arguments in ({}, {"draft_threads": 1}, {"draft": DEFAULT_DRAFT}, {"threads": 1}):
        with pytest.raises(ModelError, match="far enough"):
            Client(model=DEFAULT_DRAFT, engine="cpu", **arguments)
    drafts = [call.args[0].draft for call in spy.call_args_list]
    assert [draft and draft.dtype for draft in drafts] == ["q4", None, None, None]


def test_a_client_whose_verifier_has_the_draft_model_loads_none(monkeypatch):
    wait = EmbeddedVerifier.wait  # what it really chooses is a matter of timing
    monkeypatch.setattr(
        EmbeddedVerifier, "wait", lambda own: replace(wait(own), has_draft_model=True)
    )
    monkeypatch.setattr("edgespec._runtime.device.DraftModel", None)
    with Client(model=DEFAULT_DRAFT, engine="cpu", dtype="q8") as client:
        stats = client.chat("Why is the sky blue?", temperature=0, max_tokens=16).stats
    assert (stats.state, stats.draft_problem, stats.draft_s) == ("drafting", None, 0)
    assert stats.reply_tokens == 16


def test_distilgpt2_drafts_for_smollm2_through_text(open_engine):
    target = open_engine(prepare(DEFAULT_DRAFT, "f32", engine="llama"), max_batch=128)
    verifier = make_verifier(target)
    drafter = make_drafter(open_engine(prepare("distilbert/distilgpt2", "f32", is_draft=True)))
    assert verifier.recommended_draft == DEFAULT_DRAFT
    for text, temperature in [("Why is the sky blue?", 0.8), ("Repeat: " + "你好世界🙂 " * 4, 0)]:
        chat = [ChatMessage("user", text)]
        options = {"temperature": temperature, "max_tokens": 24}
        transcript = converse(verifier, drafter, chat, proposals_per_pass=3, **options)
        assert transcript.tokens == converse(verifier, None, chat, **options).tokens
        assert transcript.num_accepted > 3
    assert {"🙂", "你"} <= set(transcript.text)
