"""A short run of the target that tests/long/fuzz.py runs for long."""

import random

from tests.server.fuzzing import SCRIPT, exercise


def test_spoiled_conversations_raise_only_our_own_errors():
    rng = random.Random(0)
    counts = {exercise(rng.randbytes(rng.choice([4, 4, 8, 40]))) for _ in range(10_000)}
    assert exercise(b"") == len(SCRIPT)
    assert counts >= set(range(len(SCRIPT) + 1)), "some message was never the one to fail"
