import pytest

from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options, usable_defaults


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperture": 1}, "'temperture' is not supported. Did you mean temperature?"),
        ({"mirostat": 2}, "'mirostat' is not supported"),
        ({"logit_bias": {5: 101}}, "logit_bias has 101.0 for 5"),
        ({"logit_bias": {5: float("nan")}}, "logit_bias has nan"),
        ({"logit_bias": {-1: 1}}, "Give it token ids"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias has 1025 tokens"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": float("inf")}, "top_p is inf"),
        ({"top_k": "many"}, "top_k"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"stop": [""]}, "stop string"),
        ({"stop": ["x"] * 257}, "stop has 257"),
    ],
)
def test_a_bad_option_is_refused_by_name(values, message):
    with pytest.raises(RequestError, match=message):
        Options.parse({"seed": 0, **values})


def test_whole_numbers_and_lists_are_accepted():
    options = Options.parse({"seed": 2**64 - 1, "temperature": 1, "stop": ["a"]})
    assert (options.temperature, options.stop) == (1.0, ("a",))


def test_a_model_sets_only_sampling_options_and_only_within_their_range():
    recommended = {"temperature": 0.6, "top_p": 1, "top_k": -1, "min_p": None, "max_tokens": 20}
    assert usable_defaults(recommended) == {"temperature": 0.6, "top_p": 1.0}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"think": "hard"}, "one of on, off, low, medium, high"),
        ({"max_thinking_tokens": -1}, "between 0 and"),
        ({"chat_template_kwargs": "[]"}, "must be a JSON object"),
        ({"chat_template_kwargs": '{"tools": []}'}, "cannot set tools"),
        ({"chat_template_kwargs": " " * 2**18}, "262144 characters"),
    ],
)
def test_bad_options_for_the_template_are_refused(values, complaint):
    with pytest.raises(RequestError, match=complaint):
        Options.parse({"seed": 0, **values})
