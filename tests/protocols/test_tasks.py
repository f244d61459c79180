import asyncio

from edgespec_protocols.tasks import spawn


async def test_the_owner_hears_of_a_failure_and_of_nothing_else(caplog):
    async def fail():
        raise KeyError("lost")

    failures = []
    tasks = [spawn(work, failures.append) for work in (fail(), asyncio.sleep(0), asyncio.sleep(99))]
    await asyncio.sleep(0)
    tasks[-1].cancel()
    await asyncio.wait(tasks)
    assert [error.args for error in failures] == [("lost",)]
    assert "KeyError: 'lost'" in caplog.text
