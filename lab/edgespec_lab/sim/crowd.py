"""Many users on one simulated verifier, each with a device, a link and a key of their own."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from edgespec import Reply
from edgespec._network.request import Event
from edgespec._network.session import Session
from edgespec_lab.sim.loop import VirtualLoop, run_virtually
from edgespec_lab.sim.speed import questions_of
from edgespec_lab.sim.world import Models, Setup, World

_REPLIES_PER_USER = 2


def speed_per_user(models: Models, setup: Setup, num_users: int, *, drafts: bool) -> float:
    """Return the tokens per second of replies under way, until the first user has no more to ask.

    So the load never thins out. Users go through the questions from different starts.
    """
    questions, replies = questions_of(models), list[Reply]()

    async def ask(session: Session, user: int) -> None:
        for turn in range(min(_REPLIES_PER_USER, len(questions))):
            events = asyncio.Queue[Event]()
            chat, options = questions[(user + turn) % len(questions)]
            replies.append(session.start(chat, options, events.put_nowait).reply)
            while event := await events.get():
                if isinstance(event, Exception):
                    raise event

    async def main(loop: VirtualLoop) -> float:
        world = World(loop, models, replace(setup, max_requests=num_users))
        async with AsyncExitStack() as stack:
            await world.start_daemon()
            stack.push_async_callback(world.stop_daemon)
            users = range(num_users)
            sessions = [
                await stack.enter_async_context(world.connect(n, drafts=drafts)) for n in users
            ]
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(ask(*one)) for one in zip(sessions, users, strict=True)]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
            stats = [reply.stats for reply in replies if reply.token_ids]
            return sum(one.reply_tokens - 1 for one in stats) / sum(one.decode_s for one in stats)

    return run_virtually(main)
