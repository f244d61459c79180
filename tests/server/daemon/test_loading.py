"""The daemon while its model loads."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from edgespec import Client
from edgespec._network.dial import UnreachableError
from tests import tiny
from tests.daemons import free_port, run_daemon
from tests.harness import CHAT, plain_reply, wait_until
from tests.server.daemon.test_access import get

# The download begins when standard input says so.
HELD_UP = """
import sys
from edgespec_engines import loading
from edgespec_tui.cli import main
locate = loading.locate
loading.locate = lambda *given: (print(flush=True), input(), locate(*given))[-1]
sys.exit(main(sys.argv[1:]))
"""


@contextmanager
def loading(model, *flags):
    port = free_port()
    command = [sys.executable, "-c", HELD_UP, "serve", model, "--threads", "1", "--port", str(port)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, *flags], text=True, **pipes) as daemon:
        try:
            daemon.stdout.readline()
            yield daemon, f"ws://127.0.0.1:{port}"
        finally:
            daemon.kill()


def test_it_is_live_and_not_ready_until_it_serves(verifier, target_path):
    with loading(target_path) as (daemon, url):
        assert get(url, "/health/live") == (200, "ok\n")
        for path in ("/health", "/metrics"):
            assert get(url, path) == (503, "The verifier is loading its model.\n")
        with pytest.raises(UnreachableError, match=r"503\. It may be loading its model"):
            Client(url, draft=None)
        print(file=daemon.stdin, flush=True)
        wait_until(lambda: get(url, "/health")[0] == 200)  # a refused connection would raise
        with Client(url, draft=None) as client:
            list(stream := client.stream(CHAT[0].content, seed=0, max_tokens=9))
    assert stream.reply.token_ids == plain_reply(verifier.engine, max_tokens=9)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)]
)
def test_a_signal_ends_it_without_a_word_or_a_wait_for_clients(target_path, number, status):
    with (
        loading(target_path) as (daemon, url),
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))),
    ):
        daemon.send_signal(number)
        assert (daemon.wait(30), daemon.stderr.read()) == (status, "")


def test_a_model_that_does_not_load_gets_one_message(tmp_path):
    (path := tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with loading(path) as (daemon, _):
        _, errors = daemon.communicate("\n", 30)
    assert (daemon.returncode, errors.count("\n")) == (1, 1)
    assert errors.startswith("edgespec: Could not load")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            [],
            "has 81,920 tokens, and a context 1,024. Users at once: 64 with a whole context, or 64",
        ),
        (["--context=100", "--cache-tokens=400"], "and a context 100. Users at once: 3 with"),
    ],
)
def test_the_log_says_how_much_it_holds(tmp_path, flags, words):
    folder = tiny.write_model(tmp_path / "tiny", max_position_embeddings=1024)
    with loading(folder, "--engine=cpu", *flags) as (daemon, _):
        print(file=daemon.stdin, flush=True)
        assert words in next(line for line in daemon.stderr if "Serving" in line)


def test_a_stated_context_that_is_cut_gets_a_warning(target_path):
    with run_daemon(target_path, "--context=200", "--cache-tokens=100") as daemon:
        wait_until(lambda: daemon.log)
    assert daemon.log[0]["message"].startswith("The context has 100 tokens, not 200.")
