"""Early calls under wrong and hostile predictions, with the verifier and the drafter played."""

import asyncio
import json
import random
from collections import Counter
from functools import partial
from types import SimpleNamespace

from edgespec import AsyncStream, Reply, Toolbox, ToolCall, ToolResult
from edgespec._api.arguments import parse_chat, parse_options
from edgespec._network.request import Request
from edgespec._tools.call_patterns import CallPatterns
from edgespec._tools.tool_loop import ToolLoop
from edgespec_lab.sim.loop import VirtualLoop
from edgespec_protocols.reply.format import NAMED_FORMATS
from edgespec_protocols.wire.messages import Commit, Finished, Started

FORM = NAMED_FORMATS["hermes"]
KEYS = ["a", "b", 1, 1.0, True]


def first(value, *_):
    return value


def random_calls(rng):
    names = rng.choices(["get", "get", "put"], k=rng.randint(1, 3))
    return [ToolCall("", name, json.dumps({"key": rng.choice(KEYS)})) for name in names]


class World:
    """A store that the tools read and write, and a device whose replies follow a plan."""

    def __init__(self, plan, rng):
        self.plan, self.rng, self.store, self.log, self.tasks = plan, rng, Counter(), [], []
        self.num_whole_replies, self.session = 0, self

    async def get(self, key) -> str:
        value = self.store[repr(key)]
        await asyncio.sleep(self.rng.random() * 20)
        return f"{key!r} is {value}"

    async def put(self, key) -> str:
        self.log.append((self.num_whole_replies, key))
        await asyncio.sleep(self.rng.random() * 5)
        self.store[repr(key)] += 1
        return "done"

    def start(self, prompt, options, listener, _timeout, _extras):
        request = Request(prompt, options, listener, Reply(options.seed), 0)
        self.tasks.append(asyncio.create_task(self._reply(request, len(self.tasks))))
        return request

    def cancel(self, _request):
        raise AssertionError

    async def _reply(self, request, step):
        rng, texts = self.rng, [*map(FORM.spell, self.plan), "The end."]
        text, started = texts[step], Started(0, (step,), 0, tool_format="hermes")
        request.start(started)
        done = 0
        while done < len(text):
            rest, other = text[done:], FORM.spell(random_calls(rng))
            guesses = [rest, other[done:], rest.replace("get", "put"), rest[:-12] + "}" + other]
            guesses += ['"}}' + other, other.replace("get", "nothing"), '{"' * 9 + "}" * 9]
            request.draft = SimpleNamespace(guess=partial(first, rng.choice(guesses)))
            request.predict_calls()
            await asyncio.sleep(1)
            request.draft = None
            if rng.random() < 0.1:  # as after a reconnect
                request.start(started)
            part = text[done : done + rng.randint(1, 40)]
            done += len(part)
            request.commit(Commit(0, (0,), part, 0, 0, 0))
        self.num_whole_replies += 1
        request.finish(Finished(0, "stop", ""), ())


async def play(world, toolbox):
    for _ in range(3):  # teach it to expect anything, writes included
        history = [ToolResult(call, "a") for call in random_calls(world.rng)]
        toolbox._runner.patterns.observe(history, random_calls(world.rng))

    def start(chat, **options):
        return AsyncStream(world, parse_chat(chat), parse_options(options, {}), None)

    return await ToolLoop(start, "Go.", toolbox).run({"seed": 0}, 8)


def test_in_a_thousand_runs_no_guess_runs_an_unmarked_tool_or_enters_a_transcript():
    outcomes = Counter()

    async def run(seed):
        rng = random.Random(seed)
        plan = [random_calls(rng) for _ in range(rng.randint(1, 3))]
        world = World(plan, rng)
        toolbox = Toolbox([world.get, world.put], early=["get"], early_budget=3)
        transcript = await play(world, toolbox)

        store, results, writes = Counter(), [], []
        for step, calls in enumerate(plan, 1):
            for call in calls:
                key, is_write = json.loads(call.arguments)["key"], call.name == "put"
                results.append("done" if is_write else f"{key!r} is {store[repr(key)]}")
                store[repr(key)] += is_write
                writes += [(step, key)] * is_write
        assert [one["content"] for one in transcript.messages if one["role"] == "tool"] == results
        assert repr(world.log) == repr(writes)
        assert len(transcript.early_calls) <= 3 * len(transcript.replies)
        outcomes.update((one.name, one.predictor, one.is_used) for one in transcript.early_calls)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        for seed in range(1000):
            runner.run(run(seed))
    kinds = {
        ("get", predictor, is_used) for predictor in ("draft", "pattern") for is_used in (0, 1)
    }
    assert outcomes.keys() == kinds
    assert min(outcomes.values()) > 20


async def test_nothing_starts_early_once_a_write_has_been_given_up_on():
    async def put():
        await asyncio.Future()

    runner = Toolbox([put], timeout=0.01)._runner
    assert runner.epoch is not None
    assert (await runner.run(ToolCall("", "put", "{}"))).is_error
    assert runner.epoch is None


def result(name, content, **arguments):
    return ToolResult(ToolCall("", name, json.dumps(arguments)), content)


def test_a_pattern_takes_its_arguments_from_new_results():
    def history(user, order, city):
        found = json.dumps({"orders": [{"id": order}]})
        return [result("who", f"You are {user}."), result("orders", found, city=city)]

    patterns, arguments = CallPatterns(), {"user": "ann", "order": 7, "city": "Rome", "unit": "kg"}
    patterns.observe(history("ann", 7, "Rome"), [ToolCall("", "track", json.dumps(arguments))])
    (call,) = patterns.predict(history("bo", 9, "Oslo"))
    assert call.name == "track"
    assert json.loads(call.arguments) == {"user": "bo", "order": 9, "city": "Oslo", "unit": "kg"}
    assert not list(patterns.predict([result("orders", "{}")]))
    for _ in range(3):
        patterns.observe(history("cy", 1, "Bern"), [])
    assert not list(patterns.predict(history("bo", 9, "Oslo")))
