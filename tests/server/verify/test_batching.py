"""No other request changes a reply, or holds it up for long."""

import random

import pytest

from edgespec._draft.verifier_timing import DraftTiming
from edgespec_engines.interface import Extent
from edgespec_protocols.wire.messages import ChatMessage, Commit, Finished, Refused, Started
from edgespec_server.verify.batching.batch import Batch
from tests.harness import (
    at_random,
    chain,
    converse,
    make_verifier,
    plain_reply,
    spy_on,
    submit,
)


class User:
    def __init__(self, engine, number, max_tokens=40):
        self.chat = [ChatMessage("user", f"Question {number}: " + "why " * (number % 5))]
        self.options = {"seed": number, "temperature": number % 2, "max_tokens": max_tokens}
        self.truth = plain_reply(engine, self.chat, **self.options)

    def join(self, verifier):
        self.request, self.transcript = submit(verifier, self.chat, **self.options)
        self._drafter = at_random(self.truth)
        return self

    def draft(self):
        self._drafter.begin(None)
        self._drafter.update(self.transcript.tokens)
        self.request.receive(self._drafter.propose(DraftTiming()))


def sequences_of(engine):
    return engine.sequences if hasattr(engine, "sequences") else engine._sequences


def raising(error):
    def function(*_):
        raise error

    return function


def drain(verifier, users=()):
    while verifier.step():
        for user in users:
            user.draft()


@pytest.mark.parametrize(
    ("target_model", "cache_tokens", "seed"),
    [
        *(("llama", cache_tokens, seed) for cache_tokens in (2000, 150) for seed in range(4)),
        *(
            ("cpu", 2000, 0),
            ("cpu", 150, 1),
            ("torch", 2000, 0),
            ("torch", 150, 1),
            ("mlx", 150, 2),
        ),
    ],
    indirect=["target_model"],
)
def test_replies_are_the_same_in_any_batch(
    open_engine, target_model, monkeypatch, cache_tokens, seed
):
    engine, rng = open_engine(target_model, cache_tokens=cache_tokens), random.Random(seed)
    waiting = [User(engine, number, rng.randint(20, 70)) for number in range(10)]
    verifier, inputs, users = make_verifier(engine), spy_on(engine), []
    preempted, preempt = [], Batch.preempt
    monkeypatch.setattr(Batch, "preempt", lambda b, r: (preempted.append(r), preempt(b, r)))

    while verifier.step() or waiting:
        lengths = {trunk.sequence: len(trunk.ids) for trunk in verifier.batch.cache._trunks}
        extents = [Extent(one, length, length) for one, length in lengths.items() if length]
        assert engine.footprint(extents) <= cache_tokens + 48
        if waiting and rng.random() < 0.4:
            users.append(waiting.pop().join(verifier))
        for user in users:
            user.draft()
            if rng.random() < 0.002:
                user.request.cancel()

    for user in users:
        tokens, is_cancelled = user.transcript.tokens, user.transcript.reason == "cancelled"
        assert tokens == (user.truth[: len(tokens)] if is_cancelled else user.truth)
        assert len(user.transcript.of(Started)) <= 1
    assert bool(preempted) == (cache_tokens < 2000)
    assert len({seq_input.sequence for seq_input in inputs if seq_input.nodes}) > 1
    verifier.forget()
    assert not sequences_of(engine), "the cache leaks"


def test_a_long_prefill_stalls_no_reply(open_engine, target_path):
    verifier = make_verifier(open_engine(target_path, cache_tokens=2000))
    user = User(verifier.engine, 0).join(verifier)
    while not user.transcript.tokens:
        verifier.step()
    _, newcomer = submit(verifier, [ChatMessage("user", "x" * 200)], max_tokens=1)
    num_steps = 0
    while not newcomer.tokens:
        verifier.step()
        num_steps += 1
    assert len(user.transcript.of(Commit)) - 1 == num_steps > 5


def test_interleaved_chats_each_find_their_cache_and_share_a_system_prompt(
    open_engine, target_model
):
    verifier = make_verifier(open_engine(target_model, cache_tokens=2000))
    system = ChatMessage("system", "Be brief.")
    chats = [[system, ChatMessage("user", letter * 60)] for letter in "abc"]
    first = [converse(verifier, None, chat, max_tokens=5) for chat in chats]
    assert [one.of(Started)[0].num_cached > 20 for one in first] == [False, True, True]
    for chat, before in zip(chats, first, strict=True):
        again = converse(verifier, None, chat, max_tokens=5)
        (started,) = again.of(Started)
        assert started.num_cached == len(started.prompt_ids) - 1
        assert again.tokens == before.tokens == plain_reply(verifier.engine, chat, max_tokens=5)


def test_running_out_of_memory_fails_the_youngest_request_alone(open_engine, target_model):
    engine = open_engine(target_model, cache_tokens=2000)
    verifier, forward = make_verifier(engine), engine.forward
    users = [User(engine, number).join(verifier) for number in range(3)]

    def short_of_memory(inputs):
        if len(inputs) == 3 and users[2].transcript.tokens:
            raise MemoryError
        return forward(inputs)

    engine.forward = short_of_memory
    drain(verifier, users)
    assert [user.transcript.tokens == user.truth for user in users] == [True, True, False]
    assert "memory" in users[2].transcript.of(Refused)[0].message
    assert not users[2].transcript.of(Finished)


def test_idle_trunks_give_way_before_a_request_fails(open_engine, target_model):
    engine = open_engine(target_model, cache_tokens=2000)
    verifier, forward, user = make_verifier(engine), engine.forward, User(engine, 0)
    converse(verifier, None, [ChatMessage("system", "x" * 100)], max_tokens=2)

    def short_of_memory(inputs):
        if set(sequences_of(engine)) - {seq_input.sequence for seq_input in inputs}:
            raise MemoryError
        return forward(inputs)

    engine.forward = short_of_memory
    drain(verifier, [user.join(verifier)])
    assert user.transcript.tokens == user.truth


def test_a_request_that_keeps_exhausting_memory_is_the_one_to_fail(open_engine, target_path):
    engine = open_engine(target_path, cache_tokens=2000)
    verifier, forward, user = make_verifier(engine), engine.forward, User(engine, 0, max_tokens=150)
    converse(verifier, None, [ChatMessage("system", "idle")], max_tokens=2)
    glutton, transcript = submit(verifier, [ChatMessage("user", "x" * 200)])

    def short_of_memory(inputs):
        if any(
            seq_input.sampler is glutton.sampler and seq_input.needs_logits for seq_input in inputs
        ):
            raise MemoryError
        return forward(inputs)

    engine.forward = short_of_memory
    drain(verifier, [user.join(verifier)])
    assert transcript.of(Refused)
    assert user.transcript.tokens == user.truth


def test_chats_with_a_long_system_prompt_do_not_evict_each_other(open_engine, target_path):
    verifier = make_verifier(open_engine(target_path, cache_tokens=2000))
    chats = [[ChatMessage("system", "s" * 120), ChatMessage("user", c * 60)] for c in "ab"]
    *_, (started,), _ = (
        converse(verifier, None, chat, max_tokens=2).of(Started) for chat in chats * 2
    )
    assert started.num_cached == len(started.prompt_ids) - 1


def test_a_failure_that_a_request_has_outlived_is_not_held_against_it(open_engine, target_path):
    engine = open_engine(target_path, cache_tokens=2000)
    verifier, forward, user = make_verifier(engine), engine.forward, User(engine, 0, max_tokens=150)
    user.join(verifier)
    for _ in range(2):
        while len(user.transcript.tokens) < 30:
            verifier.step()
        _, youngest = submit(verifier, [ChatMessage("user", "x")])
        engine.forward = raising(MemoryError)
        verifier.step()
        engine.forward, num_tokens = forward, len(user.transcript.tokens)
        assert "memory" in youngest.of(Refused)[0].message
        while len(user.transcript.tokens) < num_tokens + 20:
            assert verifier.step()
    drain(verifier)
    assert user.transcript.tokens == user.truth


def test_a_request_whose_drafts_exhaust_memory_does_not_fail_all_others(open_engine, target_path):
    engine = open_engine(target_path, cache_tokens=2000)
    verifier, forward = make_verifier(engine), engine.forward
    users = [User(engine, number) for number in range(4)]
    glutton, transcript = submit(verifier, [ChatMessage("user", "x" * 60)], max_tokens=100)
    for user in users:
        user.join(verifier)

    def short_of_memory(inputs):
        if any(one.sampler is glutton.sampler and one.nodes for one in inputs):
            raise MemoryError
        return forward(inputs)

    engine.forward = short_of_memory
    while verifier.step():
        if all(user.transcript.tokens for user in users):
            glutton.receive(chain(len(transcript.tokens), [5, 6, 7]))
    assert transcript.of(Refused)
    assert [user.transcript.tokens == user.truth for user in users] == [True, True, True, False]


@pytest.mark.parametrize("culprit", [0, 1, 2])
@pytest.mark.parametrize("broken", ["merge", "by_survival"])
def test_an_error_in_planning_fails_its_request_and_costs_no_cache(
    open_engine, target_path, culprit, broken
):
    engine = open_engine(target_path, cache_tokens=2000)
    verifier, users = make_verifier(engine), [User(engine, number) for number in range(3)]
    converse(verifier, None, [ChatMessage("system", "x" * 100)], max_tokens=2)
    for user in users:
        user.join(verifier)
    while not all(user.transcript.tokens for user in users):
        verifier.step()
    num_idle_tokens, inputs = verifier.batch.cache.num_idle_tokens, spy_on(engine)
    setattr(users[culprit].request.tree, broken, raising(KeyError))
    users[culprit].draft()
    verifier.step()
    assert verifier.batch.cache.num_idle_tokens == num_idle_tokens > 100
    drain(verifier)
    (refused,) = users.pop(culprit).transcript.of(Refused)
    assert (refused.code, "memory" in refused.message) == ("internal", False)
    assert all(user.transcript.tokens == user.truth for user in users)
    assert {len(one.tokens) for one in inputs} == {1}
