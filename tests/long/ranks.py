"""Two ranks, for longer than the suite has time for.

python -m tests.long.ranks tokens [MODEL]    those of one rank, in float32, on a real model
python -m tests.long.ranks ends [NAME ...]   the real command, and each way in which it can end
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import psutil

from edgespec import Client
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.models.catalog import DEFAULT_TARGET
from tests import tiny
from tests.daemons import free_port, run_daemon
from tests.harness import CHAT, plain_reply, wait_until
from tests.ranks import serve_several

# Each rank runs this at its start. It slows passes, and has a rank fail or dawdle when told to.
SITE = """
import os, sys, time
if "torch.distributed.run" not in sys.orig_argv and (place := os.environ.get("TROUBLE")):
    from edgespec_engines.backends.torch import engine
    trouble = lambda name: os.path.exists(f"{place}/{name}{os.environ.get('RANK', 0)}")
    forward, load_network = engine.TorchEngine.forward, engine.load_network
    def troubled_forward(self, inputs):
        if trouble("pass"):
            raise MemoryError("None left.")
        time.sleep(0.02)
        return forward(self, inputs)
    def troubled_load(model):
        if trouble("load"):
            raise engine.ModelError("The disk is gone.")
        while trouble("dawdle"):
            open(f"{place}/dawdling", "w").close()
            time.sleep(0.1)
        return load_network(model)
    engine.TorchEngine.forward, engine.load_network = troubled_forward, troubled_load
"""
MAIN = "import sys; from edgespec_tui.cli import main; sys.exit(main())"
NUM_TOKENS = 150


def answer(name, num_ranks, truths):
    model = prepare(name, "f32", engine="torch", num_ranks=num_ranks)
    with closing(load(model, Capacity(256, 1024, 6, 48, 256), num_cores())) as engine:
        outcome = serve_several(engine, 16, truths)
        texts = [b"".join(map(engine.tokenizer.reply_bytes, one)) for one in outcome.replies]
        print(engine.placement, outcome, *texts, sep="\n  ", flush=True)
        return outcome


def compare_tokens(name=DEFAULT_TARGET):
    def in_own_process(*arguments):  # so that only one side takes memory at a time
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(answer, name, *arguments).result()

    one = in_own_process(1, None)
    two = in_own_process(2, one.replies)
    assert two.replies == one.replies
    assert min(two.num_accepted, two.num_rejected, two.num_preemptions, two.largest_batch - 1) > 0
    print("Two ranks give the tokens of one.")


class Trial:
    """Two ranks of a tiny model: under no torchrun, under one, or under one each."""

    def __init__(self, stack, num_launchers, troubles=()):
        self._stack, self.port, self.lines = stack, free_port(), []
        self.place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.model = tiny.write_model(self.place / "tiny")
        (self.place / "sitecustomize.py").write_text(SITE)
        for name in troubles:
            self.cause(name)
        serve = f"serve {self.model} --dtype f32 --port {self.port} --tensor-parallel 2".split()
        command, meeting = [sys.executable, "-c", MAIN, *serve], free_port()
        launchers = [
            f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {meeting} --no-python "
            f"--nnodes {num_launchers} --node-rank {node} --nproc-per-node {2 // num_launchers}"
            for node in range(num_launchers)
        ]
        commands = [[sys.executable, *one.split(), *command] for one in launchers] or [command]
        self.processes = list(map(self._start, commands))
        self.is_launched = bool(launchers)

    def _start(self, command):
        paths = filter(None, (str(self.place), os.environ.get("PYTHONPATH")))
        variables = {"TROUBLE": str(self.place), "PYTHONPATH": os.pathsep.join(paths)}
        environment = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}
        process = subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True, process_group=0
        )
        threading.Thread(target=self.lines.extend, args=[process.stderr], daemon=True).start()
        self._stack.callback(process.terminate)
        return process

    def cause(self, trouble):
        (self.place / trouble).touch()

    def await_ranks(self, *, is_loaded=True):
        if is_loaded:
            wait_until(lambda: any("Serving" in line for line in self.lines), 120)
        else:
            wait_until((self.place / "dawdling").exists, 120)
        parents = [psutil.Process(process.pid) for process in self.processes]
        found = [child for parent in parents for child in parent.children()]
        found += [] if self.is_launched else parents
        self.ranks = sorted(found, key=lambda one: one.environ().get("RANK", "0"))

    @contextmanager
    def replying(self, *, resumes):
        """Whatever happens within, the reply must be that of one rank."""
        self.await_ranks()
        with Client(f"ws://127.0.0.1:{self.port}", draft=None) as client, ExitStack() as spare:
            stream = client.stream(CHAT[0].content, seed=0, max_tokens=NUM_TOKENS)
            wait_until(lambda: stream.reply.token_ids)
            yield
            if resumes:
                spare.enter_context(run_daemon(self.model, "--dtype", "f32", port=self.port))
            list(stream)
        model = prepare(str(self.model), "f32", engine="torch")
        with closing(load(model, Capacity(256, 256, 1, 8, 64), 1)) as engine:
            assert stream.reply.token_ids == plain_reply(engine, max_tokens=NUM_TOKENS)
        assert stream.reply.stats.reconnects == resumes

    def expect(self, status, *complaints, within_s=20):
        """All ranks must end, with a line for each of the `complaints` and for nothing else."""
        started = time.monotonic()
        wait_until(lambda: all(map(is_gone, self.ranks)), within_s)
        print(f"  ended in {time.monotonic() - started:.1f} s")
        assert status in (None, self.processes[0].wait(60)), self.lines
        time.sleep(0.2)
        said = [line for line in self.lines if line.startswith(("{", "edgespec:"))]
        assert self.is_launched or said == self.lines, self.lines  # torchrun has a log of its own
        said = [one for one in said if one[0] != "{" or json.loads(one)["level"] != "info"]
        print(*(f"  {line}" for line in said), sep="", end="")
        assert len(said) == len(complaints)
        assert all(any(complaint in line for line in said) for complaint in complaints)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def sigterm_to_all(start):
    with (trial := start(0)).replying(resumes=False):
        for rank in trial.ranks:
            rank.terminate()
    trial.expect(0)


def sigterm_to_torchrun(start):
    with (trial := start(1)).replying(resumes=False):
        trial.processes[0].terminate()
    trial.expect(None)
    assert any("Drained" in line for line in trial.lines)


def sigterm_on_the_other_machine(start):
    with (trial := start(2)).replying(resumes=False):
        trial.ranks[1].terminate()
    trial.expect(0)


def ctrl_c(start):
    (trial := start(0)).await_ranks()
    trial.ranks[0].send_signal(signal.SIGINT)
    trial.expect(130)


def ctrl_c_while_a_follower_loads(start):
    (trial := start(0, ["dawdle1"])).await_ranks(is_loaded=False)
    trial.ranks[0].send_signal(signal.SIGINT)
    trial.expect(130)


def follower_killed_while_idle(start):
    (trial := start(0)).await_ranks()
    trial.ranks[1].kill()
    trial.expect(1, "Rank 1 ")


def follower_killed_while_loading(start):
    (trial := start(2, ["dawdle1"])).await_ranks(is_loaded=False)
    trial.ranks[1].kill()
    trial.expect(1, "Rank 1 has ended")


def follower_killed_in_a_reply(start):
    with (trial := start(2)).replying(resumes=True):
        trial.ranks[1].kill()
        trial.expect(1, "Rank 1 has ended")


def follower_goes_silent(start):
    with (trial := start(0)).replying(resumes=True):
        trial.ranks[1].suspend()
        trial.expect(1, "Rank 1 has ended, or cannot be reached", within_s=90)


def leader_killed(start):
    (trial := start(0)).await_ranks()
    trial.ranks[0].kill()
    trial.expect(-signal.SIGKILL)


def leader_killed_on_the_other_machine(start):
    (trial := start(2)).await_ranks()
    trial.ranks[0].kill()
    trial.expect(1, "Rank 0 has ended")


def pass_fails_on_the_leader(start, rank=0):
    with (trial := start(0)).replying(resumes=True):
        trial.cause(f"pass{rank}")
        trial.expect(1, f"Rank {rank} has failed: MemoryError")


def pass_fails_on_a_follower(start):
    pass_fails_on_the_leader(start, rank=1)


def load_fails_on_a_follower(start, troubles=("load1",), complaint="Rank 1 has failed: The disk"):
    trial = start(0, troubles)
    trial.ranks = [psutil.Process(trial.processes[0].pid)]
    trial.expect(1, complaint, within_s=120)


def load_fails_on_all(start):
    load_fails_on_a_follower(start, ("load0", "load1"), "edgespec: The disk is gone.")


ENDS = (
    *(sigterm_to_all, sigterm_to_torchrun, sigterm_on_the_other_machine),
    *(ctrl_c, ctrl_c_while_a_follower_loads),
    *(follower_killed_while_idle, follower_killed_while_loading, follower_killed_in_a_reply),
    *(follower_goes_silent, leader_killed, leader_killed_on_the_other_machine),
    *(pass_fails_on_the_leader, pass_fails_on_a_follower),
    *(load_fails_on_a_follower, load_fails_on_all),
)


def try_ends(*names):
    known = {end.__name__: end for end in ENDS}
    for name in names or known:
        print(name, flush=True)
        with ExitStack() as stack:
            known[name](partial(Trial, stack))


if __name__ == "__main__":
    {"tokens": compare_tokens, "ends": try_ends}[sys.argv[1]](*sys.argv[2:])
