"""A parameter is honoured under any of its usual names, ignored if harmless, or refused."""

import pytest

from edgespec import Client
from edgespec._gateway.parameter_names import ALIASES, IGNORED, OFF
from tests.edgespec.gateway.sdks import post
from tests.harness import script, spy_on
from tests.tiny import END_TOKEN

GO = [{"role": "user", "content": "Tell me the time."}]
ASK = {"messages": GO, "seed": 3, "temperature": 0.5, "max_tokens": 24}


def ask(port, status=200, **changes):
    return post(port, "/v1/chat/completions", status, **ASK | changes)


def say(port, **changes):
    return ask(port, **changes)["choices"][0]["message"]["content"]


def test_what_asks_for_nothing_changes_nothing(port):
    plain = say(port)
    hints = {"keep_alive": "5m", "cache_prompt": True, "verbosity": "low", "num_ctx": 9}
    off = {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "dry_multiplier": 0, "min_tokens": 0}
    none = {"stop": [""], "top_k": -1, "grammar": "", "tools": [], "repeat_penalty": 0}
    predicted = {"prediction": {"type": "content", "content": [{"type": "text", "text": plain}]}}
    for changes in (hints, off, none, predicted, {"repeat_penalty": 2, "repeat_last_n": 0}):
        assert say(port, **changes) == plain


def test_a_name_has_one_fate():
    assert len({*ALIASES, *IGNORED, *OFF}) == len(ALIASES) + len(IGNORED) + len(OFF)


def test_other_servers_names_give_the_reply_of_ours(port):
    plain, schema = say(port), {"enum": ["a.b"]}
    for ours, *others in [
        [{"repetition_penalty": 3}, {"repeat_penalty": 3}, {"rep_pen": 3, "repeat_last_n": -1}],
        [{"max_tokens": 3}, {"n_predict": 3}, {"max_new_tokens": 3}],
        [{"seed": 9}, {"random_seed": 9}],
        [
            {"regex": r"a\.b"},
            {"guided_choice": ["a.b"]},
            {"structured_outputs": {"regex": "a[.]b"}},
        ],
        [
            {"json_schema": schema},
            {"guided_json": schema},
            {"structured_outputs": {"json": schema}},
        ],
        [{"logit_bias": {"70": 100}}, {"logit_bias": [[70, 1000]]}],
    ]:
        assert plain != (expected := say(port, **ours))
        assert [say(port, **one) for one in others] == [expected] * len(others)


def test_what_could_change_the_reply_is_refused_by_name(port):
    for changes in [
        *({"typical_p": 0.5}, {"min_tokens": 3}, {"stop_token_ids": [5]}, {"best_of": 2}),
        *({"skip_special_tokens": False}, {"top_h": 0.5}, {"repeat_last_n": 64, "rep_pen": 2}),
    ]:
        assert ask(port, 400, **changes)["error"]["param"] == next(iter(changes))


def test_no_limit_none_and_no_seed(port):
    assert ask(port, max_tokens=-1)["usage"]["total_tokens"] == 256
    assert (
        post(port, "/completions", prompt="a", max_tokens=-1, seed=1)["usage"]["total_tokens"] > 20
    )
    assert (say(port, max_tokens=0), ask(port, max_tokens=0)["usage"]["completion_tokens"]) == (
        "",
        0,
    )
    assert say(port, seed=-1, temperature=5) != say(port, seed=-1, temperature=5)


def test_limits_lie_above_what_editors_and_agents_send(port, verifier):
    script(verifier, "abcd")
    assert say(port, stop=[f"<stop {number}>" for number in range(100)] + ["c"]) == "ab"
    tools = [{"name": f"tool_{number}", "description": "x" * 1000} for number in range(400)]
    assert post(port, "/tokenize", messages=GO, tools=tools)["count"] > 400_000


def test_several_choices_share_one_prefill(port, verifier):
    inputs, long = spy_on(verifier.engine), [{"role": "user", "content": "x" * 150}]
    whole = ask(port, n=4, messages=long)
    prompt_size = whole["usage"]["prompt_tokens"]
    assert sum(len(one.tokens) for one in inputs) <= prompt_size + 4 * 24
    assert whole["usage"]["completion_tokens"] == 4 * 24
    texts = [choice["message"]["content"] for choice in whole["choices"]]
    assert (texts, len(set(texts))) == (
        [say(port, seed=seed, messages=long) for seed in range(3, 7)],
        4,
    )


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_biases_and_ignoring_the_end_are_exact_under_drafts(port, url, verifier, temperature):
    options = {"seed": 3, "temperature": temperature, "max_tokens": 40}
    with Client(url, draft=None) as client:
        banned = client.chat(GO, **options).token_ids[0]
        options |= {"logit_bias": {banned: -100, END_TOKEN: 9}, "ignore_eos": True}
        truth = client.chat(GO, **options)
    assert (banned in truth.token_ids, END_TOKEN in truth.token_ids[:-1]) == (False, True)
    inputs = spy_on(verifier.engine, delay_s=0.02)
    (choice,) = ask(port, **options)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (truth.text, "length")
    assert len(inputs) < 36
