"""A program that ends while its draft model is at work must end cleanly, on every engine."""

import subprocess
import sys
import threading

import pytest

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from tests.harness import spy_on

# On one core, the drafter's thread is still ending as the interpreter exits.
PROGRAM = """
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import edgespec
url, folder, engine, ending = sys.argv[1:]
client = edgespec.Client(url, draft=folder, draft_engine=engine, draft_threads=2)
assert client.draft_problem is None, client.draft_problem
stream = client.stream("Go on.")
chunks = iter(stream)
while not stream.reply.stats.draft_s:
    next(chunks)
if ending == "closed":
    client.close()
"""


@pytest.mark.parametrize("ending", ["closed", "left open"])
def test_a_program_ends_cleanly_in_mid_reply(url, verifier, target_model, target_folder, ending):
    spy_on(verifier.engine, delay_s=0.1)
    command = [sys.executable, "-c", PROGRAM, url, target_folder, target_model.engine, ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_each_thread_that_ran_mlx_clears_its_streams_as_it_ends(
    open_engine, target_folder, monkeypatch
):
    mx = pytest.importorskip("mlx.core")
    engine, cleared = open_engine(prepare(str(target_folder), engine="mlx")), []
    clear = mx.clear_streams
    monkeypatch.setattr(
        mx, "clear_streams", lambda: (cleared.append(threading.get_ident()), clear())
    )
    thread = threading.Thread(
        target=lambda: [engine.forward([SequenceInput(0, [5])]) for _ in range(2)]
    )
    thread.start()
    thread.join()
    assert cleared == [thread.ident]


def test_a_forked_child_runs_the_kernel_and_ends(target_folder):
    code = """
import os, sys
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
engine = load(prepare(sys.argv[1], engine="cpu"), Capacity(64, 64, 1, 8, 64), 2)
engine.forward([SequenceInput(0, [5, 6])])
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
import signal; signal.alarm(20)
engine.forward([SequenceInput(0, [7, 8])])
"""
    assert subprocess.run([sys.executable, "-c", code, target_folder]).returncode == 0
