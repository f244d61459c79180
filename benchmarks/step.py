"""What a step costs outside the model, with a vocabulary of 150,000 tokens.

    python -m benchmarks.step [WORD ...]

The real verifier and drafter run on a stand-in engine, whose own time is left out. Its rows have a
few likely tokens above a long tail. With words, only the cases whose names have them all are run.
"1x32" is one request with 32 nodes. The verifier's sources are left out, are free to rest as they
are by default, or are *restless*, and so work in every step.

Times are the thread's CPU time. Two versions that print the same digest gave the same replies.
"""

import heapq
import random
import statistics
import string
import sys
import time
import zlib
from functools import cache, cached_property, partial
from itertools import chain, product

import numpy as np

from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.grammar.lark_writer import GrammarSpec, write_grammar
from edgespec_engines.heads.arrays import NumpyArrays
from edgespec_engines.interface import Capacity, Tokenizer, split_logits
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups, Stage
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.vocabulary import vocabulary_digest
from edgespec_protocols.wire.block import Block, BlockNode
from edgespec_protocols.wire.messages import Generate, Placement, Refused
from edgespec_server.verify.settings import ALL_SOURCES, VerifierSettings
from edgespec_server.verify.verifier import MAX_BATCH, Verifier

SOURCES = {  # those of the verifier, and whether its clock counts their work, so that they may rest
    "no sources": ((), True),
    "sources": (ALL_SOURCES, True),
    "restless": (ALL_SOURCES, False),
}
VOCAB_SIZE, END = 150_000, 149_999
NUM_ROWS, NUM_BEST = 127, 64
NUM_WARM_STEPS, NUM_DIGESTED = 10, 100
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
SETTINGS = {  # the options, and the prompt's length
    "greedy": ({"temperature": 0}, 500),
    "temperature": ({"temperature": 0.7}, 500),
    "top-p+penalty": (SAMPLED, 500),
    "top-p+penalty hot": (SAMPLED | {"temperature": 1, "top_p": 0.95}, 500),
    "top-p+penalty long": (SAMPLED, 30_000),
    "pattern": (SAMPLED | {"regex": "[a-z ]+"}, 500),
    "counted pattern": (SAMPLED | {"regex": "[a-z ]{20000}"}, 500),  # no mask ever recurs
    "schema": (SAMPLED | {"json_schema": '{"type": "string"}'}, 500),
}


class Words(Tokenizer):
    """Each byte, and random words. One in ten has a capital, which the pattern forbids."""

    end_tokens = frozenset([END])
    template = ChatTemplate("{{ messages[0].content }}")
    adds_space = False

    def __init__(self):
        rng, pieces = random.Random(0), dict.fromkeys(bytes([byte]) for byte in range(256))
        while len(pieces) < VOCAB_SIZE:
            word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8)))
            word = word.title() if rng.random() < 0.1 else word
            pieces[(" " * (rng.random() < 0.6) + word).encode()] = None
        self.pieces, self.sampling = list(pieces), {}
        self.digest = vocabulary_digest(self.pieces)

    def encode(self, text, *, with_start=False):
        return list(text.encode())

    def reply_bytes(self, token):
        return b"" if token == END else self.pieces[token]


def common_tokens(rng, count):
    """As in text, a token's frequency is about the inverse of its rank."""
    return (255 + (END - 256) ** rng.random(count)).astype(int)


class Rows:
    """A stock of logits. The best token has from a tenth to nearly all of the probability."""

    def __init__(self):
        rng, ranks = np.random.default_rng(0), np.arange(1, 2001)
        self.logits = 2 * rng.standard_normal((NUM_ROWS, VOCAB_SIZE), np.float32)
        for row in self.logits:
            tokens = list(dict.fromkeys(common_tokens(rng, 8000)))[: len(ranks)]
            slope = 1.2 + rng.exponential(1.2)
            head = 16 + 2 * slope - slope * np.log(ranks) + rng.normal(0, 0.3, len(ranks))
            row[tokens] = np.maximum(row[tokens], head)
        self.logits[:, [END, ord('"')]] = -30  # so that neither a reply nor a string ends
        self.best_tokens = np.argsort(-self.logits)[:, :NUM_BEST]
        self.best_logits = np.take_along_axis(self.logits, self.best_tokens, 1)
        weights = np.exp((self.best_logits - self.best_logits[:, :1]) / 0.7)
        self.chances = (weights / weights.sum(1, keepdims=True)).tolist()
        self.likeliest = self.best_tokens.tolist()

    @staticmethod
    def number_after(token, position):
        """The position keeps a reply from going round in a circle."""
        return hash((token, position)) % NUM_ROWS

    def draft(self, token, position, num_nodes):
        """Return the likeliest nodes after a token, as a good device would."""
        nodes, heap = [], [(-1.0, 0, token, 1.0, position)]
        while len(nodes) <= num_nodes:
            negated, parent, token, chance, place = heapq.heappop(heap)
            nodes.append(BlockNode(parent, token, chance))
            number = self.number_after(token, place)
            for child, chance in zip(
                self.likeliest[number][:8], self.chances[number], strict=False
            ):
                heapq.heappush(heap, (negated * chance, len(nodes) - 1, child, chance, place + 1))
        return Block(position, tuple(nodes[1:]))


words, stock = cache(Words), cache(Rows)


class CardOutput:
    """As from a card, every row has its pick already. This one ignores penalties and cutoffs."""

    def __init__(self, seq_input, numbers):
        self._numbers, rows, sampler = numbers, stock(), seq_input.sampler
        self._best = rows.best_tokens[numbers], rows.best_logits[numbers]
        self._picks = []
        for row, number in enumerate(numbers):
            rng = random.Random(sampler.key + len(seq_input.reply_at(row)))
            (sampled,) = rng.choices(rows.likeliest[number], rows.chances[number])
            self._picks.append(
                sampled if sampler.options.temperature else rows.likeliest[number][0]
            )

    @cached_property
    def logits(self):
        return stock().logits[self._numbers]

    def pick(self, row, allowed=None):
        if allowed is None or self._picks[row] in allowed:
            return self._picks[row]
        rivals = chain(stock().likeliest[self._numbers[row]], b'"')  # which opens a string
        return next(one for one in rivals if one in allowed)

    def best(self, count):
        return self._best[0][:, :count], self._best[1][:, :count]


class StandIn(KVCache):
    """An `Engine` with a clock that stands still while it works, and then adds `pass_s`.

    Its cache has real pages, of one number a slot, and their accounting is not left out.
    """

    name = backend = "stand-in"
    head_source = None
    placement = Placement(name, "no device", "no precision")

    def __init__(self, max_nodes, pass_s, *, is_card=False):
        self.tokenizer, self.is_card, self.pass_s = words(), is_card, pass_s
        capacity = Capacity(2**16, 2**22, 64, max_nodes, MAX_BATCH)
        super().__init__(Groups([Stage(NumpyArrays(), num_layers=1, width=1)]), capacity)
        self._own_s = self._own_wall_s = self.num_passes = self.num_rows = 0

    def outside_s(self):
        return time.thread_time() - self._own_s

    def model_clock(self):
        return self.num_passes * self.pass_s

    def clock(self):
        return time.perf_counter() - self._own_wall_s + self.model_clock()

    def forward(self, inputs):
        self.extend(inputs)
        for one in inputs if self.is_card else ():  # a card asks for masks, which is not its work
            if allowed_at := getattr(one, "allowed_at", None):
                list(map(allowed_at, range(one.num_outputs)))
        started, started_wall = time.thread_time(), time.perf_counter()
        numbers = list(map(self._row_numbers, inputs))
        if self.is_card:
            outputs = list(map(CardOutput, inputs, numbers))
        else:
            outputs = split_logits(inputs, stock().logits[[n for some in numbers for n in some]])
        self._kept = outputs  # so that freeing them counts as the engine's work too
        self.num_passes += 1
        self.num_rows += sum(map(len, numbers))
        self._own_s += time.thread_time() - started
        self._own_wall_s += time.perf_counter() - started_wall
        return outputs

    def _row_numbers(self, one):
        tokens = [*one.tokens[-1:], *(node.token for node in one.nodes)]
        rows = range(one.num_outputs)
        return [Rows.number_after(tokens[row], len(one.reply_at(row))) for row in rows]


class FlatCost(PassCost):
    """Makes every node worth scoring. It still does the work of learning."""

    def observe(self, size, seconds):
        super().observe(size, self.seconds(size))


def prompt_for(seed, length):
    return tuple(common_tokens(np.random.default_rng(seed), length).tolist())


def submit(verifier, seed, options, prompt_length):
    def hear(message):
        assert not isinstance(message, Refused), message

    message = Generate(0, (), {"seed": seed, **options}, prompt_for(seed, prompt_length), text="")
    request = verifier.make_request(message, verifier.calibration.fork(), hear)
    if request.prompt.grammar_spec:
        grammar = write_grammar(request.prompt.grammar_spec).text
        request.constrain(grammar, verifier.compiler.start(grammar))
    verifier.submit(request)
    return request


def time_verifier(setting, num_requests, num_nodes, *, is_card, sources):
    pass_s, num_steps = (0.02, 200) if num_requests == 1 else (0.04, 50)
    engine = StandIn(num_requests * num_nodes, pass_s, is_card=is_card)
    cost = FlatCost({1: pass_s, MAX_BATCH: pass_s})
    names, may_rest = sources
    clock = engine.clock if may_rest else engine.model_clock
    verifier = Verifier(engine, cost, VerifierSettings(sources=names), clock=clock)
    requests = [submit(verifier, seed, *setting) for seed in range(num_requests)]
    replies, seconds = [one.tree.committed for one in requests], []
    while not all(replies):
        verifier.step()
    num_tokens, num_rows = sum(map(len, replies)), engine.num_rows
    for _ in range(num_steps):
        for request, reply in zip(requests, replies, strict=True):
            request.receive(stock().draft(reply[-1], len(reply), num_nodes))
        started = engine.outside_s()
        verifier.step()
        seconds.append(engine.outside_s() - started)
    tokens = (sum(map(len, replies)) - num_tokens) / num_steps / num_requests
    rows = (engine.num_rows - num_rows) / num_steps / num_requests
    digest = zlib.crc32(repr(replies[0][:NUM_DIGESTED]).encode())
    facts = f"a step, {tokens:.1f} tokens of {rows:.1f} rows"
    return seconds, facts if is_card else f"{facts}, digest {digest:08x}"


def time_drafter(setting, num_steps=100, passes_per_step=4):
    """A pass has four nodes, and the target always takes three of the likeliest line."""
    values, prompt_length = setting
    options, engine, seconds = Options(seed=0, **values), StandIn(96, 0.002), []
    drafter = Drafter(make_sources(DraftModel(engine, FlatCost({1: 0.002, 4: 0.002}))))
    spec = GrammarSpec(options, ReplyFormat(), "raw")
    grammar = write_grammar(spec).text if options.is_constrained else None
    prompt_ids = prompt_for(0, prompt_length)
    drafter.begin(DraftContext(prompt_ids, options, VOCAB_SIZE, {END}, grammar=grammar))
    while not engine.num_rows:
        drafter.propose(DraftTiming())
    for _ in range(num_steps):
        started, num_rows, end = engine.outside_s(), engine.num_rows, engine.num_passes
        while engine.num_passes < end + passes_per_step and drafter.propose(DraftTiming()):
            pass
        drafter.update([node.token for node in drafter.main_line()[:3]])
        if engine.num_rows > num_rows:
            seconds.append((engine.outside_s() - started) / (engine.num_rows - num_rows))
    return seconds, f"a node, {engine.num_rows} nodes"


def cases():
    shapes = [(1, 32, "host"), (1, 32, "card"), (64, 4, "card")]
    for (*shape, place), kind, name in product(shapes, SOURCES, SETTINGS):
        if (place, kind) == ("host", "no sources") or name in ("top-p+penalty", "pattern"):
            yield (
                f"{shape[0]}x{shape[1]} {place}, {kind}, {name}",
                partial(
                    time_verifier,
                    SETTINGS[name],
                    *shape,
                    is_card=place == "card",
                    sources=SOURCES[kind],
                ),
            )
    for name, setting in SETTINGS.items():
        yield f"drafter, {name}", partial(time_drafter, setting)


def main(*wanted):
    print(f"{'ms outside the model':44}{'median':>7}{'mean':>7}")
    for name, run in cases():
        if all(word in name for word in wanted):
            seconds, facts = run()
            ms = [1000 * one for one in seconds[NUM_WARM_STEPS:]]
            print(f"{name:44}{statistics.median(ms):7.2f}{statistics.mean(ms):7.2f}  {facts}")


if __name__ == "__main__":
    main(*sys.argv[1:])
