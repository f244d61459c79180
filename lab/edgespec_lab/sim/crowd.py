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

_JOINING_S = 1.0
_MEASURED_S = 2.0


def speed_per_user(models: Models, setup: Setup, num_users: int, *, drafts: bool) -> float:
    """Return the tokens that each user gets per second, with the waits for first tokens.

    They join one by one, and ask one question after the other, each from a different start. None
    asks the same twice, so one who has no questions left counts as getting nothing.
    """
    questions, replies = questions_of(models), list[Reply]()

    async def ask(session: Session, user: int) -> None:
        await asyncio.sleep(_JOINING_S * user / num_users)
        for turn in range(len(questions)):
            events = asyncio.Queue[Event]()
            chat, options = questions[(user + turn) % len(questions)]
            replies.append(session.start(chat, options, events.put_nowait).reply)
            while event := await events.get():
                if isinstance(event, Exception):
                    raise event

    async def count_after(seconds: float) -> int:
        await asyncio.sleep(seconds)
        return sum(len(reply.token_ids) for reply in replies)

    async def main(loop: VirtualLoop) -> float:
        world = World(loop, models, replace(setup, max_requests=num_users))
        async with AsyncExitStack() as stack:
            await world.start_daemon()
            stack.push_async_callback(world.stop_daemon)
            connecting = (world.connect(user, drafts=drafts) for user in range(num_users))
            sessions = [await stack.enter_async_context(one) for one in connecting]
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(ask(one, user)) for user, one in enumerate(sessions)]
                before, after = await count_after(_JOINING_S), await count_after(_MEASURED_S)
                for task in tasks:
                    task.cancel()
        return (after - before) / _MEASURED_S / num_users

    return run_virtually(main)
