import msgspec
import pytest

from edgespec_protocols.errors import BusyError, Overflow, RequestError, from_wire, too_long
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.codec import decode, encode
from edgespec_protocols.wire.features import FEATURES, FIRST_FEATURES, fit_to
from edgespec_protocols.wire.messages import ChatMessage, Generate, Placement, Refused, Welcome

HELLO = Generate(0, (ChatMessage("user", "Hello"),), {})


def verifier(*, without):
    features = tuple(name for name in FEATURES if name != without)
    return Welcome(1, "model", 16, 16, (), "f", (0.1,), features=features)


def test_a_verifier_that_lists_nothing_gets_the_first_release_s_options():
    first = msgspec.structs.replace(verifier(without=None), features=None)
    sent = fit_to(first, HELLO, Options(seed=1)).options
    assert {f"options.{name}" for name in sent} == {
        name for name in FIRST_FEATURES if name.startswith("options.")
    }
    assert set(FIRST_FEATURES) <= set(FEATURES)


def test_an_unlisted_option_is_left_out_at_its_default():
    sent = fit_to(verifier(without="options.min_p"), HELLO, Options(seed=1, top_k=3)).options
    assert ("min_p" in sent, sent["top_k"], sent["top_p"]) == (False, 3, 1)


@pytest.mark.parametrize(
    ("feature", "request_", "options"),
    [
        ("options.min_p", HELLO, {"min_p": 0.1}),
        ("messages.tool_call_id", Generate(0, (ChatMessage("tool", "", (), "id"),), {}), {}),
        ("generate.text", Generate(0, (), {}, text=""), {}),
    ],
)
def test_using_what_is_unlisted_is_refused_by_name(feature, request_, options):
    with pytest.raises(RequestError, match=f"too old for {feature.partition('.')[2]}. Upgrade"):
        fit_to(verifier(without=feature), request_, Options(seed=1, **options))


def test_a_placement_names_its_devices_once_each():
    assert str(Placement.on("llama", [], "Q8_0")) == "llama engine, CPU, Q8_0"
    assert Placement.on("torch", ["H100", "H100", "CPU"], "bf16").device == "2 x H100 and CPU"


def test_earlier_reasoning_is_left_out_for_a_verifier_that_knows_none():
    request = Generate(0, (ChatMessage("assistant", "Yes", reasoning="Hm", name="Kit"),), {})
    (sent,) = fit_to(verifier(without="messages.reasoning"), request, Options(seed=1)).messages
    assert sent == ChatMessage("assistant", "Yes", name="Kit")


def test_a_prediction_is_left_out_for_a_verifier_that_knows_none():
    request = msgspec.structs.replace(HELLO, prediction="Hi")
    for missing, sent in (("generate.prediction", ""), (None, "Hi")):
        assert fit_to(verifier(without=missing), request, Options(seed=1)).prediction == sent


def test_a_refusal_carries_an_overflow_under_the_code_that_every_release_knows():
    for error in (too_long("Long.", Overflow(20, 16)), RequestError("Bad."), BusyError("Full.")):
        refused = decode(encode(Refused.of(0, error)))
        heard = from_wire(refused.code, refused.message, refused.overflow)
        assert (type(heard), heard.args, vars(heard)) == (type(error), error.args, vars(error))
