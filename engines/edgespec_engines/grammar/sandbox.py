"""Handing an untrusted grammar to `compile_check`, under a time limit."""

import logging
import subprocess
import sys
from typing import Literal

import msgspec

from edgespec_engines.grammar import compile_check
from edgespec_engines.grammar.lark_writer import Grammar
from edgespec_protocols.errors import RequestError, VerifierError

logger = logging.getLogger(__name__)

COMPILE_S = 5
_MAX_ERROR_CHARS = 400


def run_sandboxed(job: Literal["write", "check"], given: bytes, vocab_size: int) -> Grammar:
    """Raises `RequestError`, or `VerifierError` if the job could not start."""
    command = [sys.executable, "-P", "-m", compile_check.__name__, job, str(vocab_size)]
    try:
        run = subprocess.run(command, input=given, capture_output=True, timeout=COMPILE_S)
    except subprocess.TimeoutExpired:
        raise refusal(f"it takes over {COMPILE_S} s to compile") from None
    output = run.stdout.decode(errors="replace")
    if not output.startswith(compile_check.READY):
        logger.error("A grammar's process did not start: %s", run.stderr.decode(errors="replace"))
        raise VerifierError("A process to compile the grammar did not start. See the log.")
    verdict, result = output[1:2], output[2:]
    if verdict != compile_check.PASSED:
        raise refusal(result or "it is too deep or too large")
    return msgspec.json.decode(result, type=Grammar)


def refusal(cause: str) -> RequestError:
    return RequestError(
        "The reply cannot keep to its schema, pattern, grammar or tools. Correct or simplify them: "
        + cause.strip()[:_MAX_ERROR_CHARS]
    )
