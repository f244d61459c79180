"""How near the cpu engine's passes come to this machine's memory bandwidth and arithmetic peak.

python -m benchmarks.roofline [DTYPE ...]

No pass can be faster than reading its bytes, or than its products. The longer of the two is its
bound. Both limits are measured between the passes, since a shared machine's speed drifts.
"""

import ctypes
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np

from edgespec_engines.backends import cpu
from edgespec_engines.backends.cpu.kernel import FLAGS, FORMATS, Kernel, native_compiler
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.models.catalog import DEFAULT_TARGET
from edgespec_engines.profiling import time_pass

CONTEXTS, SIZES, PREFILL_SIZE, NUM_ROUNDS = (128, 8000), (1, 4, 6, 12), 36, 3
BITS = 32, 16, 8.25, 4.5, 16.25  # a weight's in each format, with its share of a scale
BYTES_PER_THREAD, NUM_STEPS = 1 << 29, 10_000_000


class Limits:
    """Measures bytes and products per second."""

    def __init__(self, folder):
        source, path = Path(__file__).with_suffix(".cpp"), Path(folder, "roofline.so")
        flags = *FLAGS, "-fvisibility=default", "-shared", f"-I{Path(cpu.__file__).parent}"
        subprocess.run([*shlex.split(native_compiler()), *flags, source, "-o", path], check=True)
        self._library = ctypes.CDLL(str(path))
        self._library.multiply_in_registers.restype = ctypes.c_int64
        self._memory = np.ones((num_cores(), BYTES_PER_THREAD), np.uint8)

    def bandwidth(self, threads):
        def read(thread):
            address = ctypes.c_void_p(self._memory[thread].ctypes.data)
            self._library.read_all(address, ctypes.c_int64(BYTES_PER_THREAD))
            return BYTES_PER_THREAD

        return rate(read, threads)

    def peak(self, form, threads):
        steps = ctypes.c_int64(NUM_STEPS)
        return rate(lambda _: self._library.multiply_in_registers(form, steps), threads)


def rate(work, threads):
    """The best of three, since a limit is what the machine can do when nothing is in the way."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            started = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - started))
    return max(rates)


def bound_s(network, context, num_rows, num_outputs, bandwidth, peaks):
    work = [(network.unembedding, num_outputs)]
    for layer in network.layers[: network.num_layers]:
        attention = layer.attention.query, layer.attention.key, layer.attention.value
        work += [
            (one, num_rows) for one in (*attention, layer.output, layer.gate, layer.up, layer.down)
        ]
    per_head = 2 * network.num_layers * network.head_size * context
    num_bytes = 2 * per_head * network.num_kv_heads
    arithmetic_s = num_rows * per_head * network.num_heads / peaks[FORMATS.index("f32")]
    for matrix, count in work:
        num_weights = matrix.num_outputs * matrix.num_inputs
        num_bytes += num_weights * BITS[matrix.format] / 8
        arithmetic_s += count * num_weights / peaks[matrix.format]
    return max(num_bytes / bandwidth, arithmetic_s)


def pretend_to_read(engine, length):
    """Attention takes as long over zeros, which spares minutes of prefill."""
    engine.rewind(0, 0)
    with patch.object(Kernel, "call"):
        engine.forward([SequenceInput(0, [0] * length, needs_logits=False)])
    for stage in range(2):
        for layer in range(engine._network.structure.num_layers):
            engine.storage.layer(stage, layer)[0].fill(0)


def time_prefill(engine, context):
    started = time.perf_counter()
    engine.forward([SequenceInput(0, range(PREFILL_SIZE))])
    seconds = time.perf_counter() - started
    engine.rewind(0, context)
    return seconds


def measure(engine, context, limits):
    times, shares, threads = defaultdict(list), defaultdict(list), engine.threads
    for _ in range(NUM_ROUNDS):
        peaks = [limits.peak(form, threads) for form in range(len(FORMATS))]
        machine = limits.bandwidth(threads), peaks
        for size in (*SIZES, PREFILL_SIZE):
            is_tree = size in SIZES
            seconds = time_pass(engine, size, context) if is_tree else time_prefill(engine, context)
            rows = size, size if is_tree else 1
            times[size].append(seconds)
            shares[size].append(
                bound_s(engine._network.structure, context, *rows, *machine) / seconds
            )
    median = statistics.median
    cells = (f"{n}: {1000 * median(times[n]):.0f} ms, {median(shares[n]):.0%}" for n in times)
    print(f"{engine.placement.precision}, {threads} threads, {context} tokens", *cells, sep=" | ")
    print(
        f"  {machine[0] / 1e9:.1f} GB/s; G products/s",
        *(f"{one / 1e9:.0f}" for one in peaks),
        flush=True,
    )


def main(*dtypes):
    with tempfile.TemporaryDirectory() as folder:
        limits = Limits(folder)
    for dtype in dtypes or ("bf16", "q8", "q4"):
        engine = load(
            prepare(DEFAULT_TARGET, dtype, engine="cpu"), Capacity(8192, 0, 1, 32, 8192), 1
        )
        for context in CONTEXTS:
            pretend_to_read(engine, context)
            for engine.threads in dict.fromkeys((1, num_cores())):
                measure(engine, context, limits)
        engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
