"""A verifier for a benchmark to measure against."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serve(model, *flags, environment=None):
    """Run `edgespec serve` with one thread on a free port, and yield its URL."""
    command = [Path(sys.executable).with_name("edgespec"), "serve", model, *flags]
    with subprocess.Popen(
        [*command, "--threads=1", "--port=0"], stderr=subprocess.PIPE, text=True, env=environment
    ) as daemon:
        try:
            line = ""
            for line in daemon.stderr:
                if url := re.search(r"ws://\S+:\d+", line):
                    break
            else:
                sys.exit(f"The verifier did not start. {line}")
            threading.Thread(target=daemon.stderr.read).start()  # a full pipe would stall it
            yield url[0]
        finally:
            daemon.kill()
