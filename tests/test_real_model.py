"""SmolLM2-135M-Instruct from the hub, against transformers."""

import pytest

from edgespec import Client
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.wire.messages import ChatMessage
from tests.harness import converse, make_drafter, make_verifier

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
def test_a_drafted_reply_has_transformers_greedy_tokens(tokenizer, engine):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_DRAFT, dtype=torch.float32)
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
            output = model.generate(**inputs, max_new_tokens=20, do_sample=False)
            expected = output[0, reply.stats.prompt_tokens :].tolist()
            assert reply.token_ids == expected
            assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
            chat.append({"role": "assistant", "content": reply.text})
            num_accepted += reply.stats.accepted_tokens
    assert reply.stats.cached_tokens > 40
    assert num_accepted > 0


def test_distilgpt2_drafts_for_smollm2_through_text(open_engine):
    target = open_engine(prepare(DEFAULT_DRAFT, "f32", engine="llama"), max_batch=128)
    verifier = make_verifier(target)
    drafter = make_drafter(open_engine(prepare("distilbert/distilgpt2", "f32", is_draft=True)))
    assert verifier.draft == DEFAULT_DRAFT
    for text, temperature in [("Why is the sky blue?", 0.8), ("Repeat: " + "你好世界🙂 " * 4, 0)]:
        chat = [ChatMessage("user", text)]
        options = {"temperature": temperature, "max_tokens": 24}
        transcript = converse(verifier, drafter, chat, steps_per_pass=3, **options)
        assert transcript.tokens == converse(verifier, None, chat, **options).tokens
        assert transcript.num_accepted > 3
    assert {"🙂", "你"} <= set(transcript.text)
