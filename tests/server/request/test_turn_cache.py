"""Tokenizing a chat turn by turn gives the ids of tokenizing it whole."""

import json
import random
from unittest.mock import patch

import pytest

from edgespec_engines.loading import prepare
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.wire.messages import ChatMessage, Generate
from edgespec_server.request import turn_cache
from edgespec_server.request.turn_cache import TurnCache
from tests import tiny

ADDED = {"<|im_end|>x": False, "<b>": False}
WORDS = [*tiny.SPECIALS, *ADDED, " ", "  ", "\n", "the", " the", "x", "<|", "é"]


def check(tokenizer):
    cache, rng = TurnCache(tokenizer), random.Random(0)
    for _ in range(400):
        text = "".join(rng.choices(WORDS, k=rng.randint(0, 9)))
        assert cache.encode(None, text) == tokenizer.encode(text), text


@pytest.mark.parametrize("flag", [None, "lstrip", "rstrip", "single_word", "normalized"])
@pytest.mark.parametrize("space", [None, "first", "always", "prepended"])
def test_whatever_a_tokenizer_does_beside_its_special_tokens(tmp_path, flag, space):
    path = tiny.write_model(tmp_path / "tiny", added=ADDED) / "tokenizer.json"
    settings = json.loads(path.read_text())
    for token in settings["added_tokens"] if flag else ():
        token[flag] = True
    if space == "prepended":
        settings["normalizer"] = {"type": "Prepend", "prepend": "Ġ"}
    elif space:
        settings["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "Ġ",
            "prepend_scheme": space,
        }
    path.write_text(json.dumps(settings))
    check(FolderTokenizer(path.parent))


def test_with_llama_cpp_s_tokenizer_and_a_cache_that_overflows(open_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(turn_cache, "_MAX_CHARS", 60)
    folder = tiny.write_model(tmp_path / "tiny", added=ADDED)
    check(open_engine(prepare(str(folder), "f32", engine="llama")).tokenizer)


def test_only_a_new_turn_or_another_key_s_chat_is_tokenized(verifier):
    tokenizer = verifier.engine.tokenizer
    chat = ChatMessage("user", "First"), ChatMessage("assistant", "Second")

    def tokenized(messages, owner):
        with patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
            message = Generate(0, messages, {"seed": 0})
            verifier.make_request(message, verifier.calibration, print, owner)
        return "".join(call.args[0] for call in encode.call_args_list)

    assert "First" in tokenized(chat, "one")
    longer = (*chat, ChatMessage("user", "Third"))
    assert tokenized(longer, "one") == "<|im_start|>user\nThird<|im_end|>"
    assert "First" in tokenized(longer, "other")
