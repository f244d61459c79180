"""The figures against llama-server, which is started here with the settings below.

python -m benchmarks.peers LLAMA_SERVER question.jsonl FOLDER [SUITE ...]

The results and plots go into FOLDER, and an interrupted run resumes from there.
"""

import http.client
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from benchmarks.spec_bench import select
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_tui.cli import main as edgespec

# One user, and no prompt kept for the next: our own first runs start cold too.
COMMON = "--parallel 1 --ctx-size 2048 --no-cache-prompt --cache-ram 0 --flash-attn on"
DRAFT = "--spec-type draft-simple --spec-draft-n-max {} --spec-draft-p-min {}"
NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"

# Our flags, and each peer's precision, threads and flags.
SUITES = {
    "bf16": (
        "--num-prompts 24 --link 50 200 500 --temperature 0 0.8 --modes edgespec",
        {"llama": ("bf16", 1, ""), "llama-draft": ("bf16", 1, DRAFT.format(6, 0.45))},
    ),
    "q8": (
        "--num-prompts 12 --dtype q8 --modes edgespec",
        {"llama": ("q8", 1, ""), "llama-draft": ("q8", 1, DRAFT.format(3, 0.45))},
    ),
    "others": (
        "--num-prompts 6 --modes edgespec transformers",
        {
            "llama-ngram": ("bf16", 1, NGRAM),
            "llama-2-cores": ("bf16", 2, ""),
            "llama-q4": ("q4", 1, ""),
        },
    ),
}


@contextmanager
def llama_server(program, dtype, threads, flags, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--model", prepare(DEFAULT_TARGET, dtype, engine="llama").path]
    if "draft-simple" in flags:
        command += ["--model-draft", prepare(DEFAULT_DRAFT, "q8", engine="llama").path]
    command += f"--host 127.0.0.1 --port {port} --threads {threads} {COMMON} {flags}".split()
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit(f"llama-server did not start. See {log}.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def main(program, questions, folder, *suites):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (prompts := folder / "prompts.jsonl").write_text(select(questions, "report"), encoding="utf-8")
    for suite in suites or SUITES:
        flags, peers = SUITES[suite]
        command = ["bench", *flags.split(), "--threads=1", "--draft-threads=1"]
        command += [f"--prompts={prompts}", f"--output={folder / suite}.json"]
        with ExitStack() as servers:
            for name, settings in peers.items():
                server = llama_server(program, *settings, folder / f"{suite}-{name}.log")
                command.append(f"--peer={name}={servers.enter_context(server)}")
            if status := edgespec(command):
                sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
