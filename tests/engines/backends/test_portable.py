"""The kernel on an emulated ARM CPU, and its threads."""

import os
import platform
import shlex
import shutil
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from edgespec_engines.backends import cpu
from edgespec_engines.backends.cpu.kernel import FLAGS, native_compiler
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from tests.harness import wait_until

CROSS, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
ARM_COMPILERS = {
    "gcc": f"{CROSS} -march=armv8.2-a+dotprod",
    "gcc without dot products": f"{CROSS} -march=armv8-a",
    "clang as on a Mac": "clang++ --target=aarch64-linux-gnu -mcpu=apple-m1",
}


def run_width_check(folder, compiler, *emulator):
    """Returns the logits in f32, bf16, q8 and q4."""
    sources = Path(__file__).with_name("width_check.cpp"), f"-I{Path(cpu.__file__).parent}"
    static = ["-static"] if emulator else []
    subprocess.run(
        [*shlex.split(compiler), *FLAGS, *static, *sources, "-o", folder / "check"], check=True
    )
    return np.loadtxt(subprocess.check_output([*emulator, folder / "check"]).splitlines())


@pytest.fixture(scope="module")
def native_logits(tmp_path_factory):
    return run_width_check(tmp_path_factory.mktemp("native"), native_compiler())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run on ARM itself")
@pytest.mark.skipif(not all(map(shutil.which, (CROSS, QEMU))), reason=f"needs {CROSS} and {QEMU}")
@pytest.mark.parametrize("compiler", ARM_COMPILERS)
def test_on_arm_a_token_s_logits_are_the_same_in_any_pass_and_near_ours(
    native_logits, tmp_path, compiler
):
    if not shutil.which(program := ARM_COMPILERS[compiler].split()[0]):
        pytest.skip(f"needs {program}")
    logits = run_width_check(tmp_path, ARM_COMPILERS[compiler], QEMU, "-cpu", "max")
    errors = np.linalg.norm(logits - native_logits, axis=1) / np.linalg.norm(logits, axis=1)
    assert (errors < [1e-5, 0.02, 0.02, 0.02]).all()  # some x86 CPUs round the inputs to bf16 too


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux's list of threads")
def test_workers_sleep_between_passes_and_end_with_their_caller(target_folder):
    engine = load(prepare(str(target_folder), engine="cpu"), Capacity(64, 0, 1, 8, 64), threads=4)
    has_run, may_end = threading.Event(), threading.Event()

    def ids():
        return {thread.id for thread in psutil.Process().threads()}

    def call():
        engine.forward([SequenceInput(0, [5, 6, 7])])
        has_run.set()
        may_end.wait()

    before = ids()
    (caller := threading.Thread(target=call)).start()
    try:
        has_run.wait()
        workers = ids() - before - {caller.native_id}
        assert len(workers) == 3
        wait_until(lambda: all(psutil.Process(one).status() == "sleeping" for one in workers))
        switches = [psutil.Process(one).num_ctx_switches() for one in workers]
        time.sleep(0.05)
        assert switches == [psutil.Process(one).num_ctx_switches() for one in workers]
    finally:
        may_end.set()
    wait_until(lambda: not workers & ids())
