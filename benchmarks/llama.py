"""llama.cpp as a peer: its own conversions of a model, and its server.

LLAMA_CPP is a checkout of it, with llama-server and llama-quantize built in build/bin.
"""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from edgespec_engines.loading import locate
from edgespec_engines.models.catalog import DEFAULT_DRAFT
from edgespec_engines.models.files import no_progress

# One user, who keeps the last prompt, as ours does: that saves both the template's system prompt.
COMMON = "--host 127.0.0.1 --parallel 1 --ctx-size 4096 --cache-ram 0"
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # which our weights have too


def gguf_of(llama_cpp, model, kind):
    """Return a model as BF16, Q8_0 or Q4_0. The files stay in the checkout's folder for models."""
    path = Path(llama_cpp, "models", f"{Path(model).name}-{kind}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            script, folder = Path(llama_cpp, "convert_hf_to_gguf.py"), locate(model, no_progress)
            command = sys.executable, script, folder, "--outtype=bf16", f"--outfile={partial}"
        else:
            source = gguf_of(llama_cpp, model, "BF16")
            command = Path(llama_cpp, "build/bin/llama-quantize"), source, partial, kind
        subprocess.run(command, check=True)
        partial.rename(path)
    return path


@contextmanager
def llama_server(llama_cpp, model, kind, flags):
    """Yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(llama_cpp, "build/bin/llama-server"), "-m", gguf_of(llama_cpp, model, kind)]
    if "draft-simple" in flags:
        command += ["--model-draft", gguf_of(llama_cpp, DEFAULT_DRAFT, "Q8_0")]
    command += f"--port {port} {COMMON} {flags}".split()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | HUGE_PAGES) as process,
    ):
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()[-2000:]}\nllama-server did not start with {flags}.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
