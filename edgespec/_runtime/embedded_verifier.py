"""Starting the verifier on this machine, as a child process that ends with this one."""

import json
import logging
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

from edgespec._network.dial import Address
from edgespec._runtime.pairing import runnable_form
from edgespec_engines.loading import prepare, prepare_target
from edgespec_engines.machine.cores import spare_cores
from edgespec_engines.models.catalog import (
    AUTO,
    DEFAULT_DRAFT,
    DEFAULT_TARGET,
    Dtype,
    EngineName,
    recommend_draft,
)
from edgespec_engines.models.engine_choice import rank_engines
from edgespec_engines.models.files import Model, Progress
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.errors import ModelError, RequestError, VerifierError

logger = logging.getLogger("edgespec")

_KILLED = -9  # by SIGKILL, which is how a system without memory ends a process


class EmbeddedSettings(NamedTuple):
    """What the user has chosen of an embedded verifier. None leaves the choice to us."""

    model: str | None
    engine: EngineName | None
    dtype: Dtype | None
    threads: int | None

    def check_unused(self) -> None:
        if any(value is not None for value in self):
            raise RequestError(
                "model, engine, dtype and threads set up the embedded verifier, and "
                "a server has its own. Leave them out, or the server."
            )

    def prepare(self, progress: Progress, *, may_draft: bool) -> Model:
        """Fetch the target, and if so allowed a draft model for it. Raises `ModelError`."""
        name = DEFAULT_TARGET if self.model is None else self.model
        target = prepare_target(name, AUTO, self.dtype, progress, self.engine)
        if (self.model, self.dtype, target.engine) == (None, None, "cpu"):
            # Nearly twice as fast, for next to no loss: see docs/performance.md.
            target = prepare(DEFAULT_TARGET, "q8", progress, engine="cpu")
        return self._with_draft(target, progress) if may_draft else target

    def _with_draft(self, target: Model, progress: Progress) -> Model:
        """Return the target with its recommended draft model, if that may be faster inside it.

        It may where both run on the cpu engine, and we may share the cores out as we like.
        """
        engines = {target.engine, rank_engines(None, is_draft=True)[0]}
        if engines != {"cpu"} or target.head or self.threads:
            return target
        with suppress(Exception):  # the client then tries for itself, and tells of the fault
            advice = DEFAULT_DRAFT
            if self.model is not None:
                advice = recommend_draft(FolderTokenizer(target.path).pieces) or ""
            if (name := advice and runnable_form(advice)) and ":" not in name:
                # Each step waits for it there, so fewer bytes make up for a few more misses.
                return replace(target, draft=prepare(name, "q4", progress, engine="cpu"))
        return target


class EmbeddedVerifier:
    """The daemon as a child process, on loopback with a random key."""

    def __init__(self, target: Model, threads: int | None, draft_threads: int) -> None:
        """Return while it loads. Without `threads`, it gets the cores that a drafter leaves."""
        self._api_key = secrets.token_urlsafe()  # other users of this machine can reach loopback
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "edgespec_server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C stops a reply, and must not stop the verifier
        )
        self._last_line = ""
        self._logging = threading.Thread(target=self._relay_log, name="verifier log", daemon=True)
        self._logging.start()
        cores = {
            "total": threads or spare_cores(0),
            "verifier": threads or spare_cores(draft_threads),
            "draft": draft_threads,
        }
        line = {"model": asdict(target), "cores": cores, "api_key": self._api_key}
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `wait` reports it
            self._process.stdin.write(json.dumps(line, default=str).encode() + b"\n")
            self._process.stdin.flush()

    def wait(self) -> Address:
        """Wait until it serves. Raises `ModelError` or `VerifierError` if it never will."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise VerifierError(f"While loading, the embedded verifier {self._describe_end()}")
        answer = json.loads(line)
        if "error" in answer:
            raise ModelError(answer["error"])
        url = f"ws://127.0.0.1:{answer['port']}"
        return Address(url, self._api_key, self._check, **answer["facts"])

    def close(self) -> None:
        self._process.kill()
        self._logging.join(timeout=1)  # a compiler that it started may still hold the pipe
        self._process.stderr = None
        self._process.communicate()

    def _relay_log(self) -> None:
        """The library prints nothing, and a full-screen program could not bear it."""
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                self._last_line = line.decode(errors="replace").rstrip()
                logger.warning("verifier: %s", self._last_line)

    def _check(self) -> None:
        if self._process.poll() is not None:
            raise VerifierError(f"The embedded verifier {self._describe_end()}")

    def _describe_end(self) -> str:
        status = self._process.wait()
        self._logging.join(timeout=1)
        if status == _KILLED:
            remedy = "Start it again; if memory is short, with a smaller model or dtype."
        else:
            remedy = "Start it again, and if that recurs, please report it."
        last_words = f" It last said: {self._last_line}." if self._last_line else ""
        cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
        return f"exited with status {status}{cause}.{last_words} {remedy}"
