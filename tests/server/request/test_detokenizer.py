from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from edgespec_server.request.detokenizer import Detokenizer, StopStrings


def stream(pieces, stops=()):
    detokenizer = Detokenizer(SimpleNamespace(reply_bytes=pieces.__getitem__), {})
    text, deltas = StopStrings({stop: stop for stop in stops}), []
    for token in range(len(pieces)):
        if not text.found:
            deltas.append(text.add(detokenizer.add(token)))
    return [*deltas, "" if text.found else text.add(detokenizer.flush()) + text.flush()]


def test_a_character_is_held_until_it_is_whole():
    assert stream([b"a\xf0\x9f", b"\x99", b"\x82b"]) == ["a", "", "🙂b", ""]


def test_no_part_of_a_stop_string_is_streamed():
    assert stream([b"one E", b"N", b"D two"], ["END"]) == ["one ", "", "", ""]


def test_a_false_start_is_released():
    assert stream([b"EN", b"JOY E"], ["END"]) == ["", "ENJOY ", "E"]


def test_the_earliest_stop_string_wins():
    assert stream([b"a, b. c"], [".", ","]) == ["a", ""]


@given(st.lists(st.binary(max_size=3)))
def test_deltas_join_to_the_one_shot_decoding(pieces):
    assert "".join(stream(pieces)) == b"".join(pieces).decode(errors="replace")


@given(st.text("abé"), st.text("abé", min_size=1, max_size=4), st.integers(1, 4))
def test_the_text_ends_before_the_stop_string_however_it_is_split(text, stop, size):
    data = text.encode()
    pieces = [data[i : i + size] for i in range(0, len(data), size)]
    assert "".join(stream(pieces, [stop])) == text.partition(stop)[0]
