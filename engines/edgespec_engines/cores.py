"""How many threads a model should use."""

import psutil


def num_cores() -> int:
    """Count the physical cores that this process may use. More threads only slow a pass."""
    process = psutil.Process()
    cores: int = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


def default_draft_threads() -> int:
    """A small model gains little from more than a few threads, and the rest are the user's."""
    return min(max(num_cores() // 4, 1), 4)


def spare_cores(draft_threads: int) -> int:
    """Return the threads for a verifier that shares this machine with a drafter."""
    return max(num_cores() - draft_threads, 1)
