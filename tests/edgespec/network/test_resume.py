"""Replies that outlive a real daemon."""

from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from edgespec import Client, LinkError, ModelError, RequestError, VerifierError
from edgespec_protocols.wire.features import FEATURES
from tests.daemons import run_daemon
from tests.harness import CHAT, plain_reply, spy_on

OPTIONS = {"temperature": 0.8, "seed": 3, "max_tokens": 200, "frequency_penalty": 0.3}


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(model: Path, port=0):
            daemon = stack.enter_context(run_daemon(model, port=port))
            return daemon, daemon.port

        yield start


def test_a_reply_outlives_kill_9_but_not_a_change_of_model(
    serve, verifier, target_path, draft_path
):
    daemon, port = serve(target_path)
    with Client(f"ws://127.0.0.1:{port}", draft=str(draft_path)) as client:
        calm = client.chat(CHAT[0].content, **OPTIONS)
        assert calm.token_ids == plain_reply(verifier.engine, **OPTIONS)

        def kill_and_restart(model):
            stream = client.stream(CHAT[0].content, **OPTIONS)
            chunks = iter(stream)
            text = "".join(next(chunks).text for _ in range(5))
            daemon.kill()
            daemon.wait()
            return serve(model, port)[0], stream.reply, text, chunks

        daemon, reply, text, chunks = kill_and_restart(target_path)
        assert text + "".join(chunk.text for chunk in chunks) == calm.text
        assert (reply.token_ids, reply.stats.reconnects) == (calm.token_ids, 1)

        daemon, reply, _, chunks = kill_and_restart(draft_path)
        with pytest.raises(LinkError, match="now serves another model"):
            list(chunks)
        assert calm.text.startswith(reply.text)


def test_a_client_follows_a_restart_with_a_larger_context(target_path):
    with run_daemon(target_path, "--context", "40", delay_s=0) as first:
        client = Client(f"ws://127.0.0.1:{first.port}", draft=None)
    with client, run_daemon(target_path, port=first.port, delay_s=0):
        assert len(client.chat("Hi", seed=0, max_tokens=60).token_ids) == 60


def test_a_dead_embedded_verifier_is_not_waited_for(target_path):
    before = set(psutil.Process().children())
    with Client(model=str(target_path), draft=None) as client:
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        with pytest.raises(VerifierError, match="exited with status -9"):
            client.chat("hi")


def test_a_reply_that_moves_to_an_older_verifier_ends_if_it_needs_more(url, verifier, monkeypatch):
    spy_on(verifier.engine, delay_s=0.01)
    with Client(url, draft=None) as client:
        needy, modest = (client.stream("Hi", max_tokens=60, min_p=one) for one in (0.1, 0))
        older = tuple(name for name in FEATURES if name != "options.min_p")
        monkeypatch.setattr("edgespec_server.daemon.connection.FEATURES", older)
        client._device.session._loop.call_soon_threadsafe(client._device.session.connection.abort)
        with pytest.raises(RequestError, match="too old for min_p"):
            list(needy)
        assert sum(len(chunk.token_ids) for chunk in modest) == 60
        with pytest.raises(RequestError, match="too old for min_p"):
            client.stream("Hi", min_p=0.1)


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("raise AttributeError('no_truncation')", ModelError, "did not start.*no_truncation"),
        ("import os; os.abort()", VerifierError, "status -6 .Abort.*report it"),
    ],
)
def test_a_broken_library_is_not_taken_for_a_lack_of_memory(
    target_folder, tmp_path, monkeypatch, code, kind, message
):
    (tmp_path / "tokenizers.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)  # for any core file
    with pytest.raises(kind, match=message) as caught:
        Client(model=str(target_folder), engine="cpu", draft=None)
    assert "memory" not in str(caught.value)
