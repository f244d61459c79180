"""A verifier and a drafter joined in memory, in lockstep instead of on a clock."""

import random
import time
from collections import deque
from dataclasses import dataclass
from unittest.mock import patch

from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.grammar.lark_writer import write_grammar
from edgespec_engines.interface import SequenceInput
from edgespec_protocols.draft.batched import BatchedSource
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.block import Block, BlockNode
from edgespec_protocols.wire.messages import (
    ChatMessage,
    Commit,
    Finished,
    Generate,
    Refused,
    Started,
)
from edgespec_server.verify.settings import ALL_SOURCES, VerifierSettings
from edgespec_server.verify.sources import LocalSources
from edgespec_server.verify.verifier import Verifier

CHAT = (ChatMessage("user", "Tell me the time."),)
SPARE_SEQUENCE = 99


class FlatCost(PassCost):
    """Makes every node worth scoring, whatever the machine."""

    def __init__(self, max_size, seconds=1.0):
        super().__init__({1: seconds, max_size: seconds})

    def observe(self, size, seconds):
        pass


class Expanding(BatchedSource):
    """Guesses nothing, and notes which nodes its last pass took."""

    def __init__(self, cost, can_expand=lambda _: True):
        self.cost, self._can_expand, self.nodes = cost, can_expand, []

    def can_expand(self, node):
        return self._can_expand(node)

    @classmethod
    def expand(cls, nodes):
        for source, own in nodes.items():
            source.nodes = own


def make_verifier(engine, sources=("model",), **settings):
    """Unless told otherwise it makes no free guesses, so that a test can count what it drafts."""
    if engine.head_source and sources:  # a tiny target is faster than any head
        return make_timeless_verifier(engine, sources, **settings)
    return Verifier(engine, FlatCost(24), VerifierSettings(sources=sources, **settings))


def make_timeless_verifier(engine, sources=ALL_SOURCES, draft_engine=None, **settings):
    """Drafting takes no time on its clock, so every source runs whatever the machine."""
    model = draft_engine and DraftModel(draft_engine, FlatCost(8, seconds=1e-12))
    if engine.head_source:
        engine.head.cost = FlatCost(64, seconds=1e-12)
    settings = VerifierSettings(sources=sources, **settings)
    return Verifier(engine, FlatCost(24), settings, clock=lambda: 0.0, draft_model=model)


def make_drafter(engine, width=3, retrieves=False):
    return drafter_on(DraftModel(engine, FlatCost(width)), retrieves)


def drafter_on(model, retrieves=False):
    sources = make_sources(model)
    return Drafter([one for one in sources if retrieves or not isinstance(one, Retrieval)])


def plain_reply(engine, chat=CHAT, **values):
    """The target decoding alone, a token a pass, on a sequence that nothing else uses."""
    options = Options.parse({"seed": 0, **values})
    prompt_ids = engine.tokenizer.encode_chat(chat)
    sampler, reply = Sampler(options, prompt_ids), []
    for token in prompt_ids[:-1]:
        engine.forward([SequenceInput(SPARE_SEQUENCE, [token])])
    while len(reply) < options.max_tokens and not engine.tokenizer.end_tokens & set(reply):
        (output,) = engine.forward([SequenceInput(SPARE_SEQUENCE, (prompt_ids + reply)[-1:])])
        reply.append(sampler.pick(output.logits[0], reply))
    engine.rewind(SPARE_SEQUENCE, 0)
    return reply


def chain(position, tokens):
    return Block(position, tuple(BlockNode(i, token, 1.0) for i, token in enumerate(tokens)))


class Scripted:
    """Stands in for a drafter, with a function from the reply so far to a block."""

    def __init__(self, draft):
        self._draft = draft

    def begin(self, _context):
        self._reply = []

    def update(self, tokens):
        self._reply += tokens

    def propose(self, _):
        return self._draft(self._reply)


def perfect(truth, length=6):
    return Scripted(lambda reply: chain(len(reply), truth[len(reply) : len(reply) + length]))


def always_wrong(truth):
    """Its chains go on with the true text, so accepting by position alone would be caught."""

    def draft(reply):
        first, *rest = truth[len(reply) : len(reply) + 4]
        return chain(len(reply), [first ^ 1, *rest])

    return Scripted(draft)


def at_random(truth):
    """Trees of true and false tokens, ids beyond the vocabulary, and stale or future positions."""
    rng = random.Random(0)

    def draft(reply):
        position, depths, nodes = max(len(reply) + rng.randint(-3, 1), 0), [0], []
        for index in range(40):
            parent = rng.randint(index // 2, index)
            true = truth[min(position + depths[parent], len(truth) - 1)]
            token = rng.choice([true, true, rng.randrange(256), 2**20])
            depths.append(depths[parent] + 1)
            nodes.append(BlockNode(parent, token, rng.random()))
        return Block(position, tuple(nodes))

    return Scripted(draft)


@dataclass
class Transcript:
    messages: list

    def of(self, kind):
        return [message for message in self.messages if isinstance(message, kind)]

    @property
    def tokens(self):
        return [token for commit in self.of(Commit) for token in commit.tokens]

    @property
    def text(self):
        return "".join(message.text for message in self.of(Commit | Finished))

    @property
    def num_accepted(self):
        return sum(commit.num_accepted for commit in self.of(Commit))

    @property
    def num_drafted(self):
        return sum(commit.num_drafted for commit in self.of(Commit))

    @property
    def reason(self):
        (finished,) = self.of(Finished)
        return finished.reason


def submit(verifier, chat=CHAT, sources=(), **values):
    """`sources` draft on the verifier, after those that it has of its own."""
    transcript, message = Transcript([]), Generate(0, tuple(chat), {"seed": 0, **values})
    own = verifier.sources.make()
    with patch.object(LocalSources, "make", lambda _: [*own, *sources]):
        send = transcript.messages.append
        request = verifier.make_request(message, verifier.calibration.fork(), send)
    if request.prompt.grammar_spec:
        grammar = write_grammar(request.prompt.grammar_spec).text
        request.constrain(grammar, verifier.compiler.start(grammar))
    verifier.submit(request)
    return request, transcript


def converse(
    verifier, drafter=None, chat=CHAT, *, lag=0, proposals_per_pass=5, sources=(), **values
):
    """Run one reply. Each block reaches the verifier `lag` passes late, through the codec."""
    request, transcript = submit(verifier, chat, sources, **values)
    tokenizer = verifier.engine.tokenizer
    options = Options.parse({"seed": 0, **values})
    uplink, num_seen = deque([[]] * lag), 0
    while verifier.step() and not transcript.of(Refused):
        if drafter is None or request.finish_reason:
            continue
        for message in transcript.messages[num_seen:]:
            if isinstance(message, Started):
                vocabulary = len(tokenizer.pieces), tokenizer.end_tokens, tokenizer.pieces
                drafter.begin(
                    DraftContext(message.prompt_ids, options, *vocabulary, message.grammar)
                )
            else:
                drafter.update(message.tokens)
        num_seen = len(transcript.messages)
        uplink.append([drafter.propose(DraftTiming()) for _ in range(proposals_per_pass)])
        for block in filter(None, uplink.popleft()):
            request.receive(Block.unpack(block.pack()))
    return transcript


def spy_on(engine, delay_s=0.0):
    """Record the inputs of every pass, and make each take at least `delay_s`."""
    inputs, forward = [], engine.forward

    def recording(batch):
        inputs.extend(batch)
        time.sleep(delay_s)
        return forward(batch)

    engine.forward = recording
    return inputs


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def script(verifier, *texts):
    """Make the target say these texts in turn, and then the last again. Returns its prompts."""
    engine, forward, replies, prompts = verifier.engine, verifier.engine.forward, {}, []
    tokenizer, submit = engine.tokenizer, verifier.submit

    def recording(request):
        text = texts[min(len(prompts), len(texts) - 1)]
        replies[request.sampler] = [*tokenizer.encode(text), min(tokenizer.end_tokens)]
        prompts.append(b"".join(tokenizer.pieces[token] for token in request.prompt_ids).decode())
        submit(request)

    def scripted(inputs):
        outputs = forward(inputs)
        for seq_input, output in zip(inputs, outputs, strict=True):
            for row, logits in enumerate(output.logits):
                reply = replies[seq_input.sampler]
                logits[reply[min(len(seq_input.reply_at(row)), len(reply) - 1)]] += 100
        return outputs

    engine.forward, verifier.submit = scripted, recording
    return prompts


def count_used_pages(pool):
    """Those of a `PagePool` that have been taken and are not free again."""
    return len(pool._num_holders) - len(pool._free)
