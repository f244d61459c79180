"""Simulated speed-ups over plain streaming: edgespec's, and those of its two rivals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from edgespec import Reply
from edgespec_lab.bench.stop_and_wait import best_chain
from edgespec_lab.link.shape import LinkShape
from edgespec_lab.sim.loop import VirtualLoop, run_virtually
from edgespec_lab.sim.memos import Memos
from edgespec_lab.sim.traces import Table
from edgespec_lab.sim.world import Models, Setup, World, to_cost
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage

Question = tuple[list[ChatMessage], Options]


@dataclass(frozen=True, slots=True)
class Speedups:
    """The figures of one simulated set-up."""

    edgespec: float
    stop_and_wait: float
    tokens_per_pass: float
    bytes_up_per_pass: float
    draft_share: float
    """Of the time, that in which the device's draft model worked."""
    rest_reason: str | None
    """Why it rested at the end of most replies, if it did."""


def chat_of(number: int) -> list[ChatMessage]:
    """Return the chat whose reply is that trace."""
    return [ChatMessage("user", str(number))]


def questions_of(models: Models) -> list[Question]:
    if isinstance(models, Memos):
        return models.questions
    options = Options(seed=0, temperature=0, max_tokens=models.max_tokens)
    return [(chat_of(number), options) for number in range(len(models.replies))]


def replay(models: Models, setup: Setup, *, drafts: bool = True) -> list[Reply]:
    """Return each reply. As in the benchmark, both ends start each with nothing learnt."""

    async def main(loop: VirtualLoop) -> list[Reply]:
        world, replies = World(loop, models, setup), []
        for number, question in enumerate(questions_of(models)):
            await world.start_daemon()
            try:
                async with world.connect(number, drafts=drafts) as session:
                    replies.append((await session.chat(*question)).reply)
            finally:
                await world.stop_daemon()
        return replies

    return run_virtually(main)


def speedups(models: Models, setup: Setup, *, drafts: bool = True) -> Speedups:
    """Stop-and-wait has no choice to make but a length, so its times are simply added up."""
    replies = replay(models, setup, drafts=drafts)
    stats = [reply.stats for reply in replies]
    num_tokens = sum(one.reply_tokens - 1 for one in stats)
    num_passes = sum(one.verify_passes for one in stats)
    plain_s = num_tokens * setup.verify_seconds[0]
    cost, rtt_s = to_cost(setup.verify_seconds), setup.link.rtt / 1000
    chains = (
        best_chain(one[1:], cost, setup.draft_seconds[0], rtt_s) for one in _hits(models, replies)
    )
    stop_and_wait = plain_s / sum(chain.seconds for chain in chains)
    if setup.link.slows_streaming:
        plain = replay(models, replace(setup, local_sources=()), drafts=False)
        plain_s = sum(reply.stats.decode_s for reply in plain)
    reasons = Counter(None if one.state in ("drafting", "probing") else one.reason for one in stats)
    return Speedups(
        edgespec=plain_s / sum(one.decode_s for one in stats),
        stop_and_wait=stop_and_wait,
        tokens_per_pass=num_tokens / (num_passes - len(stats)),
        bytes_up_per_pass=sum(one.bytes_up for one in stats) / num_passes,
        draft_share=sum(one.draft_s for one in stats)
        / sum(one.ttft_s + one.decode_s for one in stats),
        rest_reason=reasons.most_common(1)[0][0],
    )


def server_side(models: Models, verify_seconds: Table, draft_seconds: Table) -> float:
    """Return the speed-up of our best verifier alone: the draft model beside it, and no device."""
    setup = Setup(verify_seconds, draft_seconds, LinkShape(), local_draft_seconds=draft_seconds)
    return speedups(models, setup, drafts=False).edgespec


def _hits(models: Models, replies: Sequence[Reply]) -> list[list[bool]]:
    """Return which tokens of each reply are the draft model's best guess."""
    if isinstance(models, Memos):
        return [models.hits(number, reply.token_ids) for number, reply in enumerate(replies)]
    return [[one.rank == 0 for one in trace.positions] for trace in models.replies]
