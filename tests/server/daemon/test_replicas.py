"""Draining, and two daemons behind the nginx configuration that we ship."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import trustme

from edgespec import Client, LinkError
from tests.daemons import free_port, run_daemon
from tests.harness import CHAT, plain_reply, wait_until
from tests.server.daemon.test_access import get, metrics

ROOT = Path(__file__).parents[3]
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:{ROOT}/.venv/nginx/usr/sbin")
PROMPT = CHAT[0].content


def test_a_drain_finishes_replies_and_admits_nobody(verifier, target_path):
    with run_daemon(target_path, delay_s=0.02) as daemon:
        url = f"ws://127.0.0.1:{daemon.port}"
        with Client(url, draft=None) as client, Client(url, draft=None):
            stream = client.stream(PROMPT, seed=0, max_tokens=150)
            wait_until(lambda: stream.reply.token_ids)
            daemon.terminate()
            wait_until(lambda: get(url, "/health")[0] == 503)
            assert get(url, "/health/live")[0] == 200
            with pytest.raises(LinkError, match="503"):
                Client(url, draft=None)
            list(stream)
            assert daemon.wait(20) == 0
    assert stream.reply.token_ids == plain_reply(verifier.engine, max_tokens=150)
    assert stream.reply.stats.reconnects == 0


def test_a_daemon_that_stays_down_exits_for_its_supervisor(target_path):
    code = """if True:
        import sys
        from edgespec_tui import cli
        from edgespec_tui.commands import serve
        serve._MAX_DOWN_S, serve.Verifier.step = 1, sys.exit
        cli.main(["serve", sys.argv[1], "--port", "0"])
    """
    done = subprocess.run(
        [sys.executable, "-c", code, target_path], capture_output=True, timeout=60
    )
    assert (done.returncode, b"dead or stuck" in done.stderr) == (1, True)


@contextmanager
def run_nginx(folder, ports):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "fullchain.pem")
    certificate.private_key_pem.write_to_path(folder / "privkey.pem")
    port = free_port()
    site = (ROOT / "configs/nginx.conf").read_text().replace("/etc/edgespec", str(folder))
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}").replace("=5s", "=1s")
    site = site.replace(":8765", f":{ports[0]}").replace(":8767", f":{ports[1]}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} "
        f"http {{ access_log off; {temporary} {site} }}"
    )

    def is_up():
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([NGINX, "-e", folder / "log", "-c", folder / "nginx.conf"]) as nginx:
        try:
            wait_until(is_up)
            yield f"wss://127.0.0.1:{port}"
        finally:
            nginx.kill()


@pytest.mark.skipif(NGINX is None, reason="needs nginx")
def test_replies_behind_nginx_outlive_a_kill_and_a_drain(
    verifier, target_path, draft_path, tmp_path
):
    with ExitStack() as stack:

        def start(port=0):
            flags = ["--api-key", "key", "--drain-timeout", "0", "--cache-tokens", "2048"]
            return stack.enter_context(run_daemon(target_path, *flags, port=port, delay_s=0.03))

        def disturb(daemon, end, first_seed):
            """End a daemon in the middle of some replies, and return how many had to move."""
            options = [{"seed": first_seed + n, "max_tokens": 150} for n in range(len(clients))]
            streams = [
                one.stream(PROMPT, **mine) for one, mine in zip(clients, options, strict=True)
            ]
            wait_until(lambda: all(stream.reply.token_ids for stream in streams))
            own = metrics(f"ws://127.0.0.1:{daemon.port}", Authorization="Bearer key")
            end()
            for stream, mine in zip(streams, options, strict=True):
                assert "".join(chunk.text for chunk in stream) == stream.reply.text
                assert stream.reply.token_ids == plain_reply(verifier.engine, **mine)
            num_moved = sum(stream.reply.stats.reconnects > 0 for stream in streams)
            assert num_moved == own["vllm:num_requests_running"]
            return num_moved

        first, second = start(), start()
        url = stack.enter_context(run_nginx(tmp_path, [first.port, second.port]))
        settings = {"api_key": "key", "ca_file": tmp_path / "ca.pem"}
        drafts = [None, None, str(draft_path), "retrieval"]
        clients = [stack.enter_context(Client(url, draft=draft, **settings)) for draft in drafts]
        assert disturb(first, first.kill, 0) == 2
        start(first.port)
        assert disturb(second, second.terminate, 10) == 4
        assert second.wait(20) == 0
