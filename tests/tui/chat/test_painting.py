from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from rich.style import Style

from edgespec import Chunk
from edgespec_tui.chat.history import Message
from edgespec_tui.chat.rendering.markdown import Blocks, Look, text_of
from edgespec_tui.chat.rendering.message_view import MessageView, copyable, paint

GREEN = Style(color="green")
LOOK = Look(30, True, Style(), Style(dim=True), Style(bgcolor="#101010"), GREEN, False)
PIECES = ["\n", "\n", "\n\n", "a", "1", ".", " ", "    ", "- ", "> ", "#", "```", "~~~", "a|b"]
PIECES += ["-|-", "---", "=", "[x]: y", "[x]", "*", "\u2028", "<b>", "&#13;", "&#27;", "<ab:%1B>"]


def painted(message, look=LOOK, guess=None):
    return paint(MessageView(message, "", True, True, guess), Blocks(), look)


@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_a_text_that_grows_splits_as_it_would_at_once(pieces):
    blocks, text = Blocks(), "".join(pieces)
    for end in range(len(text)):
        blocks.split(text[:end])
    assert blocks.split(text) == Blocks().split(text)
    assert not {"\x1b", "\r"} & set("".join(text_of(line) for line in blocks.render(text, LOOK)))


def test_origins_colour_just_the_drafted_characters():
    message = Message("assistant")
    for reasoning, text, is_drafted in [
        *(("a", "", False), ("b", "c", True), ("", "\x1bd", False), ("", "**e", True))
    ]:
        message.add(Chunk(text, reasoning, is_drafted=is_drafted))
    lines = painted(message, replace(LOOK, shows_origins=True))
    coloured = [one.text for line in lines for one in line if one.style and one.style.color]
    assert (coloured, text_of(lines[-1])) == (["b", "c", "**e"], "cd**e")


def test_a_guess_is_dimmed_and_takes_the_same_room_whatever_its_length():
    message = Message("assistant", "The **sky**")
    short, long = (painted(message, guess=guess) for guess in (" is", " is" + " blue" * 30))
    assert [text_of(line) for line in short] == ["The sky is", ""]
    assert (len(long), short[0][-1].style) == (2, LOOK.muted)
    assert [*map(copyable, long)] == ["The sky", ""]
