"""Timing an engine's passes at start-up, and remembering the result for the next start.

On a slow model one sweep over the sizes is all that a start can afford, and one sweep is noisy. So
the sweeps add up over several starts, and after that a start needs none.
"""

import hashlib
import math
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Annotated

import msgspec

from edgespec_engines.interface import Engine, SequenceInput, Threaded
from edgespec_engines.machine.disk_cache import writable_path
from edgespec_engines.models.files import Model
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.messages import Placement

_FORMAT_VERSION = 1
_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 18, 24, 32, 48, 64, 96, 128)
"""Those that fill a kernel's tiles are the cheapest per row. Tiles have 6, 12 or 16 rows."""
_NUM_SWEEPS = 3
_NUM_THREAD_ROUNDS = 2
_STEEP_SLOWDOWN = 3  # by then compute dominates, and the curve goes on as a line


class _Timings(msgspec.Struct):
    """A profile as it is cached: the best time so far for each size of pass."""

    num_sweeps: Annotated[int, msgspec.Meta(ge=0)] = 0
    best_s: dict[int, Annotated[float, msgspec.Meta(ge=1e-9, le=3600)]] = {}


def profile(
    engine: Engine, model: Model, threads: int, *, max_size: int, budget_s: float
) -> dict[int, float]:
    """Return the seconds of a pass by its size. The engine must be empty."""
    name = _record_name(engine, model, threads, max_size)
    timings = _read(name)
    time_pass(engine, 1)  # the first pass also pages the weights in
    deadline = time.perf_counter() + budget_s
    while timings.num_sweeps < _NUM_SWEEPS:
        _sweep(engine, timings, max_size)
        _save(name, timings)
        if time.perf_counter() > deadline:
            break
    # Noise only adds time, and a size that looks too slow would never run to be corrected.
    best_s = timings.best_s
    return {size: min(best_s[larger] for larger in best_s if larger >= size) for size in best_s}


@contextmanager
def using_threads(engine: Engine, threads: int) -> Iterator[None]:
    """Run some passes with so many threads. With 0, or an engine that has none, nothing changes."""
    if not (threads and isinstance(engine, Threaded)):
        yield
        return
    own, engine.threads = engine.threads, threads
    try:
        yield
    finally:
        engine.threads = own


def speedup_with_threads(engine: Engine, threads: int) -> float:
    """Return how much faster a plain pass would be with more threads. The engine must be empty."""
    is_on_cpu = engine.placement.device == Placement.CPU
    if not (is_on_cpu and isinstance(engine, Threaded)) or threads <= engine.threads:
        return 1.0
    own = engine.threads
    best_s = dict.fromkeys([threads, own], math.inf)
    for count in [threads, own] * _NUM_THREAD_ROUNDS:
        with using_threads(engine, count):
            best_s[count] = min(best_s[count], time_pass(engine, 1))
    return min(max(best_s[own] / best_s[threads], 1), threads / own)


def _sweep(engine: Engine, timings: _Timings, max_size: int) -> None:
    best_s = timings.best_s
    for size in (size for size in _SIZES if size <= max_size):
        best_s[size] = min(best_s.get(size, math.inf), time_pass(engine, size))
        if size >= 4 and best_s[size] > _STEEP_SLOWDOWN * best_s[1]:
            break
    timings.num_sweeps += 1


def time_pass(engine: Engine, size: int, trunk_length: int = 0) -> float:
    """Time a token and a binary tree or a chain below it, on the trunk that sequence 0 has."""
    tree, num_children = DraftTree(), 2 if engine.capacity.has_branches else 1
    nodes = [tree.root]
    for index in range(size - 1):
        nodes.append(tree.add(nodes[index // num_children], token=index % 2, chance=1))
    seq_input = SequenceInput(
        0, [0], nodes[1:], sampler=Sampler(Options(seed=0, temperature=0), [])
    )
    started = time.perf_counter()
    engine.forward([seq_input])
    elapsed = time.perf_counter() - started
    engine.rewind(0, trunk_length)
    return elapsed


def _record_name(engine: Engine, model: Model, threads: int, max_size: int) -> str:
    machine = platform.node(), platform.machine(), os.cpu_count()
    weights = model.path.resolve(), model.path.stat().st_mtime_ns, model.dtype, model.num_ranks
    program = _FORMAT_VERSION, version("edgespec"), engine.backend
    facts = machine, weights, program, threads, max_size
    return f"profiles/{hashlib.sha256(repr(facts).encode()).hexdigest()}.json"


def _read(name: str) -> _Timings:
    """A missing or damaged record is made anew."""
    with suppress(OSError, ValueError, ModelError):
        timings = msgspec.json.decode(writable_path(name).read_bytes(), type=_Timings)
        sizes = tuple(sorted(timings.best_s))
        if sizes and sizes == _SIZES[: len(sizes)]:  # as a sweep leaves them
            return timings
    return _Timings()


def _save(name: str, timings: _Timings) -> None:
    with suppress(OSError, ModelError):  # without a record, the next start only takes longer
        writable_path(name).write_bytes(msgspec.json.encode(timings))
