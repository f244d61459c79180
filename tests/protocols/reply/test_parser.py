import pytest
from edgespec._parsers.reasoning import ReasoningParser
from hypothesis import given
from hypothesis import strategies as st

CASES = [
    ("opening", "<think>\nA < b.\n\nSo.\n</think>\n\nYes <think>", "A < b.\n\nSo.", "Yes <think>"),
    ("opening", "\n <think></think> Hi", "", "Hi"),
    ("opening", " <thin ice </think>", "", " <thin ice </think>"),
    ("opening", "<thi", "", "<thi"),
    ("opening", "<think>cut off </thi", "cut off </thi", ""),
    ("thinking", "\nHm </think>\nNo.", "Hm", "No."),
    ("answering", "<think>raw</think>", "", "<think>raw</think>"),
]


@pytest.mark.parametrize(("phase", "text", "reasoning", "answer"), CASES)
@given(cuts=st.sets(st.integers(0, 50)))
def test_the_split_does_not_depend_on_where_tokens_end(phase, text, reasoning, answer, cuts):
    splitter, ends = ReasoningParser(phase), sorted(cuts)
    parts = [splitter.add(text[a:b]) for a, b in zip([0, *ends], [*ends, None], strict=True)]
    assert list(map("".join, zip(*parts, splitter.flush(), strict=True))) == [reasoning, answer]
