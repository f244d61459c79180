"""What a turn of 200 tokens costs before its prefill, in a short chat and in one of 30,000 tokens.

python -m benchmarks.long_chat [MODEL]

It runs no model, but only a tokenizer. Each chat has the same 20 tools, and has had a turn before.
"""

import inspect
import json
import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from edgespec._api.arguments import parse_chat, parse_options
from edgespec._api.reply import Reply
from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._network.request import Request as DeviceRequest
from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_engines.loading import prepare
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.draft.retrieval import History
from edgespec_protocols.wire import codec
from edgespec_protocols.wire.features import FEATURES
from edgespec_protocols.wire.messages import Welcome
from edgespec_server.request.request import Request
from edgespec_server.request.turn_cache import TurnCache
from edgespec_server.verify.calibration import Calibration
from edgespec_server.verify.settings import ALL_SOURCES
from edgespec_server.verify.sources import LocalSources

NUM_TURNS = 15
RESULT_CHARS = 720  # a turn then has about 200 tokens
CONTEXT_LENGTH = 2**16
TEXT = {"type": "string", "description": "What the tool works on."}
TOOLS = [
    {
        "name": f"tool_{number}",
        "description": "Does one of the things that an agent needs.",
        "parameters": {
            "type": "object",
            "properties": {"path": TEXT, "old": TEXT, "new": TEXT, "limit": {"type": "integer"}},
            "required": ["path"],
        },
    }
    for number in range(20)
]


def make_turn(number, source):
    """A call, and a piece of real code as its result."""
    function = {"name": "tool_0", "arguments": json.dumps({"path": f"file_{number}.py"})}
    result = source[number * RESULT_CHARS :][:RESULT_CHARS]
    return [
        {"role": "assistant", "tool_calls": [{"id": f"call_{number}", "function": function}]},
        {"role": "tool", "tool_call_id": f"call_{number}", "content": result},
    ]


class Ends:
    """The steps that both ends take for a turn, without the link and the model."""

    def __init__(self, model):
        self.tokenizer = tokenizer = FolderTokenizer(prepare(model, engine="cpu").path)
        size, ends = len(tokenizer.pieces), tuple(tokenizer.end_tokens)
        self.compiler = GrammarCompiler([*map(tokenizer.reply_bytes, range(size))], ends)
        self.target = Welcome(1, model, CONTEXT_LENGTH, size, ends, "", (1.0,), features=FEATURES)
        self.grammar, self.encode = None, partial(TurnCache(tokenizer).encode, None)
        engine = SimpleNamespace(tokenizer=tokenizer, head_source=None)
        self.sources, self.history = LocalSources(ALL_SOURCES, engine, self.compiler), History()
        self.ms = defaultdict(list)

    @contextmanager
    def timing(self, name):
        started = time.perf_counter()
        yield
        self.ms[name].append(1000 * (time.perf_counter() - started))

    def take_turn(self, chat):
        """Return the prompt's length."""
        with self.timing("the device packs the request"):
            options = parse_options({"tools": TOOLS}, {})
            asked = DeviceRequest(parse_chat(chat), options, lambda _: None, Reply(0), 0)
            frame = codec.encode(asked.to_message(0, self.target))
        with self.timing("rendering and tokenizing"):
            sent = []
            facts = self.tokenizer, CONTEXT_LENGTH, Calibration(), sent.append, self.sources.make()
            request = Request(codec.decode(frame), *facts, encode=self.encode)
        self.grammar = self.grammar or self.compiler.write(request.prompt.grammar_spec).text
        with self.timing("the grammar, and the verifier's index"):
            request.constrain(self.grammar, self.compiler.start(self.grammar))
        with self.timing("the ids go back, and the device's index"):
            request.start(num_cached=0)
            asked.start(codec.decode(codec.encode(sent[0])))
            Drafter(make_sources(None, self.history)).begin(asked.to_context(self.target))
        return len(request.prompt_ids)


def main(model="HuggingFaceTB/SmolLM3-3B"):
    source = "".join(map(inspect.getsource, (inspect, statistics, json.decoder)))
    medians = {}
    for num_earlier in (0, 140):
        ends, chat = Ends(model), [{"role": "user", "content": "Tidy this project up."}]
        for number in range(num_earlier + NUM_TURNS):
            chat += make_turn(number, source)
            if number >= num_earlier:
                length = ends.take_turn(chat)
        medians[length] = {name: statistics.median(ms[1:]) for name, ms in ends.ms.items()}
    print(f"{'ms, at so many tokens':42}", *(f"{length:8}" for length in medians))
    for name in medians[length]:
        print(f"{name:42}", *(f"{one[name]:8.1f}" for one in medians.values()))
    print(f"{'in all':42}", *(f"{sum(one.values()):8.1f}" for one in medians.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
