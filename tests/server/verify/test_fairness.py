"""No key starves another, and work in the background costs nobody else."""

import random

import pytest

from edgespec_engines.loading import prepare
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.errors import BusyError
from edgespec_protocols.wire.messages import Finished, Generate, Refused, Started
from edgespec_server.tuning import BatchTuning
from edgespec_server.verify.batching import queue
from edgespec_server.verify.settings import VerifierSettings
from edgespec_server.verify.verifier import Verifier
from tests.engines.families import write_family
from tests.harness import FlatCost, Transcript, count_used_pages, make_verifier, spy_on

A, B = "key a", "key b"


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_family(folder, "llama", max_position_embeddings=8192)
    return prepare(str(folder), "f32", engine="cpu")


@pytest.fixture
def serve(open_engine, long_model):
    def start(cache_tokens=8192, max_sequences=8, model=long_model):
        engine = open_engine(model, 8192, cache_tokens=cache_tokens, max_sequences=max_sequences)
        return Verifier(engine, FlatCost(32), VerifierSettings(sources=()))

    return start


def text(length, seed):
    return random.Random(seed).choices(range(10, 200), k=length)


def ask(verifier, owner, ids, max_tokens=5, *, is_background=False):
    options = {"seed": 0, "max_tokens": max_tokens, "ignore_eos": True}
    message = Generate(0, (), options, tuple(ids), text="", is_background=is_background)
    transcript = Transcript([])
    send = transcript.messages.append
    verifier.submit(verifier.make_request(message, verifier.calibration, send, owner))
    return transcript


def steps_until(verifier, condition):
    count = 0
    while not condition():
        assert verifier.step() or condition()
        count += 1
    return count


def drain(verifier):
    while verifier.step():
        pass


@pytest.mark.parametrize(
    ("count", "length"), [(2, 4200), (128, 20), (128, 120), (1, 8000), (1, 8180)]
)
def test_a_short_chat_gets_its_first_token_within_a_few_passes(serve, count, length):
    verifier = serve(max_sequences=16)
    for number in range(count):
        ask(verifier, A, text(length, number), max_tokens=100)
    for _ in range(4):
        verifier.step()
    chat = ask(verifier, B, text(30, -1))
    assert steps_until(verifier, lambda: chat.tokens) <= 4


def test_keys_share_the_seats_however_many_requests_each_has(serve):
    verifier = serve()
    for owner, count in ((A, 40), (B, 6)):
        for number in range(count):
            ask(verifier, owner, text(10, number), max_tokens=50)
        verifier.step()
    assert sorted(one.owner for one in verifier.batch.running) == [A] * 4 + [B] * 4


def test_a_reply_that_keeps_yielding_to_another_key_gets_on_and_is_the_same(serve):
    verifier, waits = serve(cache_tokens=500), []
    alone = ask(verifier, A, text(350, 0), max_tokens=120)
    drain(verifier)
    long = ask(verifier, A, text(350, 0), max_tokens=120)
    while not long.of(Finished):
        verifier.step()
        chat = ask(verifier, B, text(150, len(waits) + 1))
        waits.append(steps_until(verifier, lambda chat=chat: chat.of(Started)))
        steps_until(verifier, lambda chat=chat: chat.of(Finished))
    assert long.tokens == alone.tokens
    assert (waits[0], len(waits)) == (1, 5)
    assert max(waits) < 1.5 * BatchTuning.PROTECTED_TOKENS


def test_a_reply_that_yields_its_seat_keeps_its_cache(open_engine, long_model):
    verifier = make_verifier(open_engine(long_model, 2000, max_sequences=3), (), max_running=2)
    replies = [ask(verifier, A, text(200, number), max_tokens=30) for number in range(2)]
    steps_until(verifier, lambda: all(one.tokens for one in replies))
    inputs = spy_on(verifier.engine)
    ask(verifier, B, [5])
    drain(verifier)
    assert (verifier.batch.num_preemptions, {len(one.tokens) for one in inputs}) == (1, {1})


@pytest.mark.parametrize("passing_key", [A, B])
def test_a_request_that_fits_passes_one_that_does_not_within_a_bound(serve, passing_key):
    verifier, passers = serve(cache_tokens=1000), []
    ask(verifier, passing_key, text(100, 0), max_tokens=30)
    verifier.step()
    ask(verifier, A, text(950, 1), is_background=True)  # which is not the one that is passed
    large = ask(verifier, A, text(900, 1))
    while not large.of(Started):  # one is always running, so there would never be room
        if len(verifier.batch.running) < 4 and verifier.batch.num_queued < 3:
            passers.append(ask(verifier, passing_key, text(100, len(passers) + 2), max_tokens=60))
        verifier.step()
    assert sum(bool(one.of(Started)) for one in passers) == BatchTuning.MAX_PASSERS


def test_an_overdue_request_bars_nobody_who_leaves_it_room(serve):
    verifier = serve(cache_tokens=1000)
    ask(verifier, "key c", text(200, 0), max_tokens=200)
    verifier.step()
    large = ask(verifier, A, text(800, 1))
    for number in range(BatchTuning.MAX_PASSERS + 4):
        chat = ask(verifier, B, text(5, number), max_tokens=1)
        assert steps_until(verifier, lambda chat=chat: chat.tokens) == 1
    assert not large.of(Started)


def test_a_request_joins_once_another_s_windows_have_let_go(serve, tmp_path):
    write_family(tmp_path, "mistral", max_position_embeddings=8192)
    verifier = serve(cache_tokens=1100, model=prepare(str(tmp_path), "f32", engine="cpu"))
    first, second = (ask(verifier, A, text(1500, number), max_tokens=50) for number in range(2))
    verifier.step()
    assert not second.of(Started)
    steps_until(verifier, lambda: second.of(Started))
    assert len(first.tokens) < 3


def test_the_background_takes_no_more_than_its_share_from_other_keys_idle_chats(serve):
    verifier = serve(cache_tokens=1000)
    ask(verifier, B, text(450, 0))
    drain(verifier)
    large, small = (ask(verifier, A, text(n, n), is_background=True) for n in (900, 400))
    drain(verifier)
    assert (large.of(Refused)[0].code, len(small.tokens)) == (BusyError.code, 5)


def test_an_overdue_request_does_not_bar_a_key_that_has_less(serve):
    verifier = serve()
    first, _ = (ask(verifier, A, text(4200, number)) for number in range(2))
    for number in range(BatchTuning.MAX_PASSERS + 4):
        chat = ask(verifier, B, text(10, number), max_tokens=1)
        assert steps_until(verifier, lambda chat=chat: chat.tokens) == 1
    assert not first.tokens


@pytest.mark.parametrize(
    ("family", "engine"), [("llama", "cpu"), ("qwen3_5_text", "cpu"), ("gemma3_text", "torch")]
)
def test_a_system_prompt_is_computed_and_stored_once(serve, tmp_path, family, engine):
    write_family(tmp_path, family, max_position_embeddings=8192)
    verifier = serve(max_sequences=32, model=prepare(str(tmp_path), "f32", engine=engine))
    inputs, system, most_pages = spy_on(verifier.engine), text(2000, 0), 0
    chats = [ask(verifier, A, [*system, 201 + number], max_tokens=4) for number in range(32)]
    while verifier.step():
        most_pages = max(most_pages, count_used_pages(verifier.engine.pool))
    assert all(len(chat.tokens) == 4 for chat in chats)
    assert [chat.of(Started)[0].num_cached for chat in chats] == [0, *[2000] * 31]
    assert sum(len(one.tokens) for one in inputs) == 2000 + 32 * 4
    assert most_pages <= len(verifier.engine.storage.groups) * (2000 // 32 + 32)
    verifier.forget()
    assert count_used_pages(verifier.engine.pool) == 0


def test_another_key_neither_waits_for_a_prompt_nor_finds_it_cached(serve):
    verifier = serve()
    chats = [ask(verifier, owner, text(300, 0)) for owner in (A, B)]
    verifier.step()
    assert [chat.of(Started)[0].num_cached for chat in chats] == [0, 0]


def test_those_that_wait_for_a_prompt_go_on_if_its_request_is_cancelled(serve):
    verifier = serve()
    _, *followers = (ask(verifier, A, [*text(300, 0), number]) for number in range(3))
    verifier.step()
    (leader,) = verifier.batch.running
    leader.cancel()
    drain(verifier)
    assert [len(one.tokens) for one in followers] == [5, 5]


def test_under_churn_no_pass_runs_out_of_pages_and_none_is_lost(serve, tmp_path):
    write_family(tmp_path, "qwen3", max_position_embeddings=8192)  # with and without a window
    verifier = serve(cache_tokens=900, model=prepare(str(tmp_path), "f32", engine="cpu"))
    rng, chats = random.Random(0), []
    while len(chats) < 80:
        if rng.random() < 0.2:
            ids = text(rng.choice([40, 400]), rng.randrange(3)) + text(
                rng.randrange(90), len(chats)
            )
            chats.append(ask(verifier, rng.choice([A, B]), ids, rng.randint(1, 60)))
        verifier.step()
    drain(verifier)
    assert all(chat.reason == "length" for chat in chats)
    assert verifier.batch.num_preemptions > 0
    verifier.forget()
    assert count_used_pages(verifier.engine.pool) == 0


def test_the_background_takes_only_what_costs_next_to_nothing(open_engine, long_model):
    cost = PassCost({1: 1.0, 4: 1.01, 5: 1.5, 64: 20.0})
    cost.observe = lambda *_: None
    verifier = Verifier(open_engine(long_model, 2000), cost, VerifierSettings(sources=()))
    chat = ask(verifier, B, [5], max_tokens=20)
    guess, inputs = ask(verifier, A, text(200, 0), is_background=True), spy_on(verifier.engine)
    assert steps_until(verifier, lambda: chat.of(Finished)) == 21
    assert {len(one.tokens) for one in inputs[:40]} == {1, 3}
    drain(verifier)
    assert guess.tokens == (ask(verifier, B, text(200, 0)), drain(verifier))[0].tokens


@pytest.mark.parametrize("room", [{"max_sequences": 1}, {"cache_tokens": 400}], ids=str)
def test_the_background_is_dropped_first_and_what_it_computed_stays(serve, room):
    verifier = serve(**room)
    guess = ask(verifier, A, text(300, 0), is_background=True)
    for _ in range(5):
        verifier.step()
    real = ask(verifier, A, text(350, 0))
    verifier.step()
    assert guess.of(Refused)[0].code == BusyError.code
    assert real.of(Started)[0].num_cached > 100


@pytest.mark.parametrize("num_common", [0, 100])
def test_the_versions_of_a_background_prompt_leave_other_keys_their_chats(serve, num_common):
    verifier = serve(max_sequences=4)
    ask(verifier, B, text(100, 0))
    for version in range(1, 7):
        drain(verifier)
        ask(verifier, A, text(num_common, 9) + text(80, version), is_background=True)
    drain(verifier)
    assert (verifier.batch.cache.num_idle_tokens < 300) == bool(num_common)
    again = ask(verifier, B, text(100, 0))
    drain(verifier)
    assert again.of(Started)[0].num_cached == 99


def test_the_background_waits_while_anyone_else_does(serve):
    verifier = serve(cache_tokens=500)
    guess = ask(verifier, B, text(10, 0), is_background=True)
    _, second = (ask(verifier, A, text(300, number)) for number in (1, 2))
    steps_until(verifier, lambda: guess.of(Started))
    assert second.of(Started)


def test_a_full_queue_drops_the_background_and_then_the_key_with_the_most(serve, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED_REQUESTS", 4)
    verifier = serve()
    guess = ask(verifier, B, [5], is_background=True)
    own = [ask(verifier, A, [5]) for _ in range(4)]
    for owner, is_background in ((A, False), (B, True)):
        with pytest.raises(BusyError):
            ask(verifier, owner, [5], is_background=is_background)
    chat = ask(verifier, B, [5])
    drain(verifier)
    assert [bool(one.of(Refused)) for one in (guess, *own, chat)] == [1, 0, 0, 0, 1, 0]
