import json

import pytest

from edgespec_engines.loading import prepare
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.errors import ModelError, RequestError
from edgespec_protocols.wire.messages import ChatMessage
from tests import tiny
from tests.harness import CHAT


def test_the_start_token_is_not_doubled(open_engine, tmp_path):
    folder = tiny.write_model(
        tmp_path / "tiny", template="{{ bos_token }}{{ messages[0].content }}"
    )
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"add_bos_token": True}))
    ids = open_engine(prepare(str(folder), engine="llama")).tokenizer.encode_chat(CHAT)
    assert ids[0] == 1
    assert ids.count(1) == 1


def test_pieces_spell_the_prompt_and_replies_omit_special_tokens(open_engine, target_model):
    tokenizer = open_engine(target_model).tokenizer
    ids = tokenizer.encode_chat([ChatMessage("user", "the 猫\0")])
    assert b"".join(tokenizer.pieces[i] for i in ids).decode() == (
        "<|im_start|>user\nthe 猫\0<|im_end|>\n<|im_start|>assistant\n"
    )
    assert b"".join(map(tokenizer.reply_bytes, ids)).decode() == "user\nthe 猫\0\nassistant\n"


def test_a_model_without_a_template_says_so(open_engine, make_gguf):
    with pytest.raises(RequestError, match="no chat template"):
        open_engine(make_gguf(template=None)).tokenizer.encode_chat(CHAT)


def render(source):
    return ChatTemplate(source, bos_token="", eos_token="").render(CHAT)


def test_a_template_s_refusal_reaches_the_user():
    with pytest.raises(RequestError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


def test_templates_run_in_a_sandbox():
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}")


def test_templates_get_the_helpers_of_transformers():
    assert render("{{ '<é>' | tojson }}{{ strftime_now('%%') }}") == '"<é>"%'
    with pytest.raises(ModelError, match="not valid Jinja"):
        render("{% if %}")


def test_templates_may_test_for_tools_and_mark_generations():
    assert render("{{ tools is none }}{% generation %}!{% endgeneration %}") == "True!"
