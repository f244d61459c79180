"""What the Python client offers an agent: a system message, text parts, and a cue to shorten."""

import pytest

from edgespec import Client, RequestError, Toolbox
from tests.harness import script


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_a_system_message_and_text_parts_give_the_plain_chat_s_prompt(url, verifier):
    prompts = script(verifier, "Yes.")
    with Client(url, draft=None) as client:
        client.chat([{"role": "system", "content": "A\nB"}, {"role": "user", "content": "C\nD"}])
        client.chat("C\nD", system="A\nB")
        client.chat([{"role": "user", "content": parts("C", "D")}], system=parts("A", "B"))
        with Toolbox([]) as toolbox:
            client.act("C\nD", toolbox, system="A\nB")
    assert prompts == prompts[:1] * 4


def test_bad_content_is_refused_by_its_cause(url):
    with Client(url, draft=None) as client:
        for ask, options, words in [
            (client.chat, {"system": [{"type": "image_url"}]}, "'image_url' is not supported"),
            (client.chat, {"prediction": 5}, "prediction must be text"),
            (client.complete, {"system": "A"}, "Raw text has no system message"),
        ]:
            with pytest.raises(RequestError, match=words) as caught:
                ask("Go.", **options)
            assert caught.value.overflow is None
        with pytest.raises(RequestError) as caught:
            client.chat("x" * 300)
        assert caught.value.overflow == (318, 256)
