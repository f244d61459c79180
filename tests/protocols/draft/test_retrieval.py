import json
import random
import re

import pytest

from edgespec_protocols.draft.retrieval import History, Retrieval
from edgespec_protocols.draft.retrieval.corpus import Corpus, grams_ending
from edgespec_protocols.draft.retrieval.edits import Edits
from edgespec_protocols.draft.retrieval.escapes import respell
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.draft.tuning import HistoryTuning
from edgespec_protocols.sampling.options import Options

END = 0
TEXT = list(range(100, 400))


FILE = """def greet(name):
\tif not name:
\t\traise ValueError("Who is it?")
\treturn re.sub("\\s+", " ", name)
"""


def context_of(prompt, owner=None, prediction=(), **options):
    options = Options(seed=0, **options)
    return DraftContext(prompt, options, 1000, {END}, owner=owner, prediction_ids=prediction)


def messages(count, length=50, seed=0):
    rng = random.Random(seed)
    return [[*rng.choices(range(1, 1000), k=length - 1), END] for _ in range(count)]


def joined(chat):
    return [token for message in chat for token in message]


class Words:
    """As real tokenizers do, it joins the letter of an escape with the word after it."""

    def __init__(self):
        self.pieces, self.num_encoded = [""], 0

    def text_of(self, token):
        return self.pieces[token].encode()

    def encode(self, text):
        words = re.findall(r" ?\w+|\s+|[^\w\s]+", text)
        self.pieces += [word for word in dict.fromkeys(words) if word not in self.pieces]
        self.num_encoded += len(words)
        return [self.pieces.index(word) for word in words]


class Reader:
    def __init__(self, prompt, history=None, spelling=None, *, reply=(), **facts):
        self.tree, self.retrieval = DraftTree(), Retrieval(history, lambda _: spelling)
        self.tree.committed += reply
        self.retrieval.begin(context_of(prompt, **facts), self.tree)

    def read(self, *tokens):
        old_root = self.tree.root
        self.tree.commit(*tokens)
        self.retrieval.update(old_root, tokens)
        self.retrieval.propose(Demand())
        return self

    def depth_along(self, tokens):
        return len(self.tree.root.follow(tokens))

    def count_passes(self, reply):
        """Each takes the guesses that are right, and one token more."""
        num_passes, committed = 0, self.read().tree.committed
        while rest := reply[len(committed) :]:
            self.read(*rest[: self.depth_along(rest) + 1])
            num_passes += 1
        self.retrieval.remember(reply)
        return num_passes


@pytest.mark.parametrize("size", [2, 2**12])
def test_a_prompt_is_indexed_as_it_would_be_token_by_token(size):
    tokens = random.Random(0).choices(range(4), k=100)
    for split in range(len(tokens)):
        in_bulk, one_by_one = Corpus(size), Corpus(size)
        in_bulk.extend(tokens[:split])
        in_bulk.extend(tokens[split:])
        for token in tokens:
            one_by_one.append(token)
        grams = grams_ending(tokens[:split])
        found = list(in_bulk.find(grams))
        assert found == list(one_by_one.find(grams))
        assert all(
            list(in_bulk.tokens[place - length : place]) == tokens[split - length : split]
            for place, length in found
        )
        assert size == 2 or {length for _, length in found} == {len(gram) for gram, _ in grams}


def test_it_reaches_further_the_longer_a_copy_has_held():
    reader = Reader(TEXT).read(*TEXT[:2])
    assert reader.depth_along(TEXT[2:]) == 6
    assert reader.read(*TEXT[2:150]).depth_along(TEXT[150:]) > 60
    assert not reader.retrieval.propose(Demand())


@pytest.mark.parametrize(
    ("strange", "resumes_at"), [([7], 51), ([7, 8, 9], 51), ([TEXT[53]], 54), ([7, TEXT[52]], 53)]
)
def test_a_copy_is_picked_up_at_once_after_an_edit(strange, resumes_at):
    assert Reader(TEXT).read(*TEXT[:50], *strange).depth_along(TEXT[resumes_at:]) > 0


def test_a_replacement_is_foreseen_the_second_time():
    source = [*TEXT[:60], 1, *TEXT[60:120], 1, *TEXT[120:]]
    reader = Reader(source).read(*TEXT[:60], 2, *TEXT[60:120])
    assert min(reader.depth_along([name, *TEXT[120:]]) for name in (1, 2)) > 1


def test_it_goes_on_below_another_source_s_guess():
    reader = Reader(TEXT).read(1)
    reader.tree.add(reader.tree.add(reader.tree.root, TEXT[9], 0.9), TEXT[10], 0.9)
    assert reader.retrieval.propose(Demand())
    assert reader.depth_along(TEXT[9:]) > 2


def test_it_stops_at_an_end_token_and_at_the_limit():
    assert (
        Reader([*TEXT[:55], END, *TEXT[55:]])
        .read(*TEXT[:50])
        .depth_along([*TEXT[50:55], END, TEXT[55]])
        == 6
    )
    assert Reader(TEXT, max_tokens=55).read(*TEXT[:50]).depth_along(TEXT[50:]) == 4


def test_its_chances_follow_its_record():
    rng = random.Random(0)
    reader, stated, hits = Reader(rng.choices(range(1, 6), k=200)), 0, 0
    for index, token in enumerate(rng.choices(range(1, 6), k=1200)):
        chances = reader.tree.root.guesses.get(reader.retrieval, {})
        stated += (index > 400) * sum(chances.values())
        hits += (index > 400) * (token in chances)
        reader.read(token)
    assert stated == pytest.approx(hits, rel=0.2)


def test_a_reply_that_is_resumed_goes_on_with_its_copy():
    assert Reader(TEXT, reply=TEXT[:50]).read().depth_along(TEXT[50:]) > 20


@pytest.mark.parametrize(("old", "new"), [([1], [3, 4, 5]), ([1, 2], [3]), ([1, 2], [3, 4, 5])])
def test_a_name_of_several_tokens_is_changed_in_one_run_the_second_time(old, new):
    source = [*TEXT[:60], *old, *TEXT[60:120], *old, *TEXT[120:]]
    reader = Reader(source).read(*TEXT[:60], *new, *TEXT[60:120])
    assert min(reader.depth_along([*name, *TEXT[120:]]) for name in (old, new)) > 20


@pytest.mark.parametrize("new", [[3, 4], [3, 1, 2], list(range(3, 20))])
def test_an_edit_is_not_expected_of_other_text_or_if_it_was_an_insertion_or_long(new):
    again = [1, 9] if new == [3, 4] else [1, 2]
    source = [*TEXT[:60], 1, 2, *TEXT[60:120], *again, *TEXT[120:]]
    assert 3 not in Reader(source).read(*TEXT[:60], *new, *TEXT[60:120]).tree.root.children


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("is_reply_escaped", [False, True])
def test_text_is_found_again_in_its_other_spelling(is_reply_escaped, is_finished):
    words, spellings = Words(), [FILE, json.dumps(FILE)[1:-1]]
    prompt = words.encode(spellings[not is_reply_escaped]) + [END] * is_finished
    reply = words.encode(spellings[is_reply_escaped])
    assert list(respell(prompt, words)) == reply
    assert 2 * Reader(prompt, None, words).count_passes(reply) < Reader(prompt).count_passes(reply)


def test_text_with_nothing_to_escape_has_one_spelling():
    words = Words()
    assert not respell(words.encode("Hello there."), words)


def test_escaping_cannot_multiply_a_text_without_bound():
    words = Words()
    assert len(respell(words.encode("\t" * 100), words)) == HistoryTuning.MAX_GROWTH


def test_a_prediction_is_followed_from_the_first_token_even_against_the_prompt():
    prompt = [1, 2, 3, 4, 5, 6, 7, 8, *TEXT[::-1], END, 1, 2, 3, 4, 5, 6, 7, 8]
    reader = Reader(prompt, prediction=TEXT).read()
    assert reader.depth_along(TEXT) > 20
    assert max(reader.tree.root.children.values(), key=lambda one: one.chance).token == TEXT[0]


@pytest.mark.parametrize(
    ("strange", "resumes_at"), [([7], 51), ([], 150), (list(range(1, 30)), 50), ([7, 8], 10)]
)
def test_a_prediction_is_picked_up_again_after_an_edit(strange, resumes_at):
    reader = Reader([99], prediction=TEXT).read(*TEXT[:50], *strange, *TEXT[resumes_at:][:2])
    assert reader.depth_along(TEXT[resumes_at + 2 :]) > 10


def test_a_prediction_serves_inside_a_call_too():
    words = Words()
    reply = words.encode(f"write({json.dumps(FILE)})")
    reader = Reader(words.encode("Go."), None, words, prediction=words.encode(FILE))
    assert reader.count_passes(reply) < len(reply) / 4


@pytest.mark.parametrize("is_reply", [False, True])
def test_an_earlier_request_serves_its_owner_alone(is_reply):
    history, text = History(), [*TEXT, END]
    Reader([1] if is_reply else text, history, owner="a").count_passes(text if is_reply else [1])
    assert Reader([2], history, owner="b").count_passes(text) == len(text)
    assert Reader([2], history, owner="a").count_passes(text) < 12


def test_the_prompt_wins_over_an_earlier_chat_that_matches_as_well():
    history, prompt = History(), [*TEXT[:20], 1, END, 5]
    Reader(prompt, history)
    Reader([*TEXT[:20], 2, END], history)
    guesses = Reader(prompt, history).read(*TEXT[10:20]).tree.root.children
    assert guesses[1].chance > guesses[2].chance


def test_a_reply_starts_from_the_record_of_its_owner_s_earlier_ones():
    history, (*earlier, last) = History(), messages(20)
    for message in earlier:
        Reader(message, history, owner="a").count_passes(message)
    taught, new = (Reader(last, history, owner=one).read(last[0]) for one in "ab")
    assert taught.depth_along(last[1:]) > 2 * new.depth_along(last[1:])


def test_a_turn_indexes_only_what_it_adds_wherever_the_rest_of_the_chat_stands():
    history, words, chat = History(), Words(), []
    for number in range(20):
        question, answer = ([*words.encode(f"{one}{number}\n" * 20), END] for one in "qa")
        chat, words.num_encoded = [*chat, question], 0
        corpus = history.recall(context_of(joined(chat)), words).corpus
        assert words.num_encoded <= 2 * 41  # the last answer, and this question
        history.add_reply(None, answer)
        chat.append(answer)
    size = len(history.recall(context_of(joined(chat)), words).corpus)
    assert size < 2.3 * len(joined(chat))
    history.recall(context_of(joined(chat[:1] + chat[20:] + chat[5:9])), words)
    assert len(corpus) == size


def test_text_without_end_tokens_is_indexed_once_as_it_grows():
    history, text = History(), random.Random(0).choices(range(1, 1000), k=6000)
    for length in range(100, len(text), 100):
        recall = history.recall(context_of(text[:length]), None)
        assert len(recall.rest) < HistoryTuning.MAX_PASSAGE_TOKENS
    assert len(text) - 100 <= len(recall.corpus) + len(recall.rest) <= len(text)


def test_old_text_gives_way_but_not_that_of_a_running_reply_or_a_prompt(monkeypatch):
    monkeypatch.setattr(HistoryTuning, "MAX_OWNER_TOKENS", 1024)
    history, (first, second, *others) = History(), messages(100)
    running = Reader(first + second, history)
    for message in others:
        assert len(history.recall(context_of(message), None).corpus) < 1024 + 100
    assert running.count_passes(first) < 12
    assert Reader([1], history).count_passes(second) > 40
    assert Reader([1], history).count_passes(others[-8]) < 12
    recall = history.recall(context_of(others[-8]), None)
    assert list(recall.corpus.tokens[slice(*recall.bounds[-2:])]) == others[-8]


def test_only_the_end_of_a_very_long_prompt_is_indexed(monkeypatch):
    monkeypatch.setattr(HistoryTuning, "MAX_PROMPT_TOKENS", 500)
    chat = messages(100)
    assert Reader(joined(chat)).count_passes(chat[-10]) < 12
    assert Reader(joined(chat)).count_passes(chat[-11][:40]) > 35


def test_all_owners_share_one_bound_and_the_least_recent_gives_way(monkeypatch):
    monkeypatch.setattr(HistoryTuning, "MAX_TOKENS", 3 * HistoryTuning.TABLE_TOKENS)
    history, text = History(), [*TEXT, END]
    readers = [Reader(text, history, owner=owner) for owner in "abac"]
    readers[1].retrieval.remember(text)
    assert len(history) // HistoryTuning.TABLE_TOKENS == 2
    assert Reader([1], history, owner="a").count_passes(text) < 12
    assert Reader([1], history, owner="b").count_passes(text) == len(text)


def test_a_reply_that_never_began_is_not_remembered():
    Retrieval(history := History()).remember([*TEXT, END])
    assert Reader([1], history).count_passes(TEXT) == len(TEXT)


def test_a_very_short_message_is_indexed_with_the_next():
    short, long = [5, END], messages(1)[0]
    recall = History().recall(context_of([*short, *long]), None)
    assert recall.bounds[-1] - recall.bounds[-2] == len(short) + len(long)


def test_an_edit_that_leaves_the_copy_twice_is_learnt_from_where_it_first_did():
    edits = Edits()
    for place, token in ((0, 1), (1, 2)):
        edits.open(TEXT, place)
        edits.append(token)
    for token in TEXT[2:10]:
        edits.append(token)
    assert edits.find(TEXT, 0) == ((100, 101), (1, 2))


def test_after_a_rest_it_finds_its_place_again_and_knows_the_text_that_it_skipped():
    tree, retrieval, novel = DraftTree(), Retrieval(), list(range(500, 560))
    retrieval.begin(context_of(TEXT), tree)
    for tokens, expected in ((novel + TEXT[50:60], TEXT[60]), (novel[:9], novel[9])):
        old_root = tree.root
        tree.commit(*tokens)
        retrieval.skip(old_root, tokens)
        retrieval.propose(Demand())
        assert list(tree.root.guesses[retrieval]) == [expected]
