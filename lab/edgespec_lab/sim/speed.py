"""Simulated speed-ups over plain streaming: edgespec's, and those of its two textbook rivals."""

from collections import Counter
from dataclasses import dataclass

from edgespec import Reply
from edgespec_lab.bench.stop_and_wait import best_chain
from edgespec_lab.sim.loop import VirtualLoop, run_virtually
from edgespec_lab.sim.traces import Table, Traces
from edgespec_lab.sim.world import Setup, World, to_cost
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage

_MAX_NODES = 32
_NODE_SHARE_OF_PASS = 1 / 400
_NUM_LEAVES = 4


@dataclass(frozen=True, slots=True)
class Speedups:
    """The figures of one simulated set-up."""

    edgespec: float
    stop_and_wait: float
    server_side: float
    """Stop-and-wait with the draft model beside the verifier, and so with no link between them."""
    tokens_per_pass: float
    bytes_up_per_pass: float
    draft_share: float
    """Of the time, that in which the draft model worked."""
    rest_reason: str | None
    """Why it rested at the end of most replies, if it did."""


def assumed_verifier(pass_ms: float) -> Table:
    """Return the nearly flat curve of a large model on a GPU."""
    return tuple(pass_ms / 1000 * (1 + _NODE_SHARE_OF_PASS * n) for n in range(1, _MAX_NODES + 2))


def assumed_drafter(pass_ms: float) -> Table:
    return (pass_ms / 1000,) * _NUM_LEAVES


def chat_of(number: int) -> list[ChatMessage]:
    return [ChatMessage("user", str(number))]


def replay(traces: Traces, setup: Setup, *, drafts: bool = True) -> list[Reply]:
    """Return the reply to each trace. As in the benchmark, none has learnt from another."""
    options = Options(seed=0, temperature=0, max_tokens=traces.max_tokens)

    async def main(loop: VirtualLoop) -> list[Reply]:
        world, replies = World(loop, traces, setup), []
        for number in range(len(traces.replies)):
            await world.start_daemon()
            try:
                async with world.connect(number, drafts=drafts) as session:
                    replies.append((await session.chat(chat_of(number), options)).reply)
            finally:
                await world.stop_daemon()
        return replies

    return run_virtually(main)


def speedups(traces: Traces, setup: Setup) -> Speedups:
    """The rivals have no choices to make but a length, so their times are simply added up."""
    stats = [reply.stats for reply in replay(traces, setup)]
    num_tokens = sum(one.reply_tokens - 1 for one in stats)
    num_passes = sum(one.verify_passes for one in stats)
    plain_s = num_tokens * setup.verify_seconds[0]
    if setup.link.slows_streaming:
        plain_s = sum(reply.stats.decode_s for reply in replay(traces, setup, drafts=False))

    def waiting(rtt_s: float) -> float:
        cost, draft_s = to_cost(setup.verify_seconds), setup.draft_seconds[0]
        hits = ([one.rank == 0 for one in trace.positions[1:]] for trace in traces.replies)
        seconds = sum(best_chain(one, cost, draft_s, rtt_s).seconds for one in hits)
        return num_tokens * setup.verify_seconds[0] / seconds

    reasons = Counter(one.reason if one.state == "resting" else None for one in stats)
    return Speedups(
        edgespec=plain_s / sum(one.decode_s for one in stats),
        stop_and_wait=waiting(setup.link.rtt / 1000),
        server_side=waiting(0),
        tokens_per_pass=num_tokens / (num_passes - len(stats)),
        bytes_up_per_pass=sum(one.bytes_up for one in stats) / num_passes,
        draft_share=sum(one.draft_s for one in stats)
        / sum(one.ttft_s + one.decode_s for one in stats),
        rest_reason=reasons.most_common(1)[0][0],
    )
