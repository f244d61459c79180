"""Completions of text and of ids, fill-in-the-middle, and the tokenizer's routes."""

import pytest

from tests.edgespec.gateway.sdks import Chat, Ollama, post
from tests.harness import script

QWEN = {f"<|{name}|>": False for name in ("fim_prefix", "fim_suffix", "fim_middle", "file_sep")}
ASK = {"seed": 4, "temperature": 1, "max_tokens": 8}


def texts(response):
    assert [one["index"] for one in response["choices"]] == [*range(len(response["choices"]))]
    return [one["text"] for one in response["choices"]]


def test_ids_and_several_prompts_give_what_each_gives_alone(port):
    prompts = ["Once", "Twice upon"]
    alone = [post(port, "/v1/completions", prompt=one, n=2, **ASK) for one in prompts]
    ids = [post(port, "/tokenize", prompt=one)["tokens"] for one in prompts]
    assert texts(post(port, "/v1/completions", prompt=ids[0], n=2, **ASK)) == texts(alone[0])
    for given in (prompts, ids):
        together = post(port, "/v1/completions", prompt=given, n=2, **ASK)
        assert texts(together) == texts(alone[0]) + texts(alone[1])
        assert together["usage"]["prompt_tokens"] == sum(map(len, ids))
    chunks = post(port, "/v1/completions", prompt=prompts, n=2, stream=True, **ASK)
    choices = [chunk["choices"][0] for chunk in chunks]
    streamed = ["".join(one["text"] for one in choices if one["index"] == i) for i in range(4)]
    assert (streamed, len(set(streamed))) == (texts(together), 4)


def test_bad_prompts_are_refused_by_their_cause(port):
    for prompt, words in [
        ([], "prompt is empty"),
        ([[]], "prompt is empty"),
        ([1, "a"], "mixes token ids"),
        ([-1], "prompt[0]"),
        ([5000], "no token 5000"),
        (["a", "x" * 300], "300 tokens"),
    ]:
        assert words in post(port, "/v1/completions", 400, prompt=prompt)["error"]["message"]
    refusal = post(port, "/v1/completions", 400, prompt="a", suffix="b")["error"]["message"]
    assert "The model has no tokens for fill-in-the-middle" in refusal


@pytest.mark.parametrize(
    ("added", "prompt"),
    [
        (QWEN, "<|fim_prefix|>a = <|fim_suffix|> + 1<|fim_middle|>"),
        ({"[PREFIX]": True, "[SUFFIX]": True}, "[SUFFIX] + 1[PREFIX]a = "),
    ],
)
def test_the_middle_is_filled_by_the_model_s_own_tokens(scripted, added, prompt):
    port, prompts = scripted(f"42{next(iter(added))}more", added=added)
    filled = Chat(port).api.completions.create(model="any", prompt="a = ", suffix=" + 1").choices[0]
    assert (filled.text, filled.finish_reason) == ("42", "stop")
    assert Ollama(port).api.generate("any", "a = ", " + 1").response == "42"
    filled = post(port, "/infill", input_prefix="a = ", input_suffix=" + 1")
    assert (filled["content"], filled["stop_type"]) == ("42", "eos")
    assert prompts == [prompt] * 3


def test_a_file_that_spells_a_marker_stays_text(scripted):
    port, _ = scripted("x", added=QWEN)

    def count(text):
        extra = [{"filename": text, "text": text}]
        parts = {"input_prefix": text, "input_suffix": text, "prompt": text, "input_extra": extra}
        return post(port, "/infill", **parts)["tokens_evaluated"]

    assert count("<|fim_suffix|><|im_end|>") == count("(|fim_suffix|)(|im_end|)")


def test_infill_takes_what_llama_vim_sends(scripted):
    port, prompts = scripted("1:\n    pass\n\n    return\n  done()", added=QWEN)
    ask = {
        **{"input_prefix": "def f():\n", "prompt": "    if ", "input_suffix": "\n"},
        **{"input_extra": [{"filename": "b.py", "text": "B = 1\n", "time": 1}], "id_slot": 0},
        **{"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "stop": []},
        **{"t_max_prompt_ms": 500, "response_fields": ["content"], "top_k": 40},
    }
    warming = post(port, "/infill", **ask, n_predict=0)
    assert (warming["content"], warming["tokens_predicted"]) == ("", 0)
    filled = post(port, "/infill", **ask, n_indent=4)
    assert filled["content"] == "1:\n    pass\n\n    return\n  "
    assert filled["timings"]["cache_n"] == filled["tokens_evaluated"] - 1
    *parts, last = post(port, "/infill", **ask, t_max_predict_ms=1e-9, stream=True)
    assert ("".join(one["content"] for one in parts), last["stop"]) == ("1:\n", True)
    assert prompts[0] == (
        "<|file_sep|>b.py\nB = 1\n<|file_sep|>file\n"
        "<|fim_prefix|>def f():\n<|fim_suffix|>\n<|fim_middle|>    if "
    )


def test_llama_cpp_s_own_completion(port, verifier):
    script(verifier, "abcd")
    first, second = post(port, "/completion", prompt=["x", [5, 6]], stop=["c"], n_probs=2)
    assert (first["content"], first["stopping_word"], second["index"]) == ("ab", "c", 1)
    assert [len(one["top_logprobs"]) for one in first["completion_probabilities"]] == [2, 2]


def test_text_goes_to_tokens_and_back(port):
    text = "the é<|im_end|>" + "x" * 300
    listed = post(port, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [one["piece"] for one in listed[:6]] == ["t", "he", " ", [195], [169], "<|im_end|>"]
    assert post(port, "/detokenize", tokens=[one["id"] for one in listed])["content"] == text
    assert post(port, "/tokenize", content="")["tokens"] == []
    assert post(port, "/detokenize", tokens=[])["content"] == ""
    chat = {"messages": [{"role": "user", "content": "Go."}]}
    ids = post(port, "/tokenize", **chat)["tokens"]
    assert (
        post(port, "/detokenize", tokens=ids)["prompt"]
        == post(port, "/apply-template", **chat)["prompt"]
    )
    assert "no token 5000" in post(port, "/detokenize", 400, tokens=[5000])["error"]["message"]
    assert "nothing to tokenize" in post(port, "/tokenize", 400)["error"]["message"]
