"""Starting the verifier on this machine, as a child process that ends with this one."""

import json
import secrets
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

from edgespec_engines.files import Model
from edgespec_protocols.errors import ModelError, VerifierError


class EmbeddedVerifier:
    def __init__(self, model: Model, threads: int) -> None:
        """Start loading a prepared model, and return at once."""
        self.api_key = secrets.token_urlsafe()  # other users of this machine can reach loopback
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "edgespec_server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C stops a reply, and must not stop the verifier
        )
        settings = {"model": asdict(model), "threads": threads, "api_key": self.api_key}
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `wait_for_url` reports it
            self._process.stdin.write(json.dumps(settings, default=str).encode() + b"\n")
            self._process.stdin.flush()

    def wait_for_url(self) -> str:
        """Wait until it serves. Raises `ModelError` or `VerifierError` if it never will."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise VerifierError(
                f"The embedded verifier exited with status {self._process.wait()} while loading. "
                "If memory is short, choose a smaller model or dtype."
            )
        answer = json.loads(line)
        if "error" in answer:
            raise ModelError(answer["error"])
        return f"ws://127.0.0.1:{answer['port']}"

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
