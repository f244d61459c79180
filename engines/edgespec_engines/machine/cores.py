"""How many threads a model should use."""

from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def num_cores() -> int:
    """Count the physical cores that this process may use. More threads only slow a pass."""
    process = psutil.Process()
    cores: int = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(process, "cpu_affinity"):
        cores = min(cores, len(process.cpu_affinity()))
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota_us, period_us = map(int, _CONTAINER_QUOTA.read_text().split())
        cores = min(cores, max(quota_us // period_us, 1))
    return cores


def default_draft_threads() -> int:
    """A small model gains little from more than a few threads, and the rest are the user's."""
    return min(max(num_cores() // 4, 1), 4)


def spare_cores(draft_threads: int) -> int:
    """Return the threads for a verifier that shares this machine with a drafter."""
    return max(num_cores() - draft_threads, 1)
