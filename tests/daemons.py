"""The real command in a process of its own."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

# The tiny model would have finished before anything could happen to it.
_SLOW = """
import sys, time
try:
    from edgespec_server.verify.verifier import Verifier
except ImportError:  # release 0.1
    from edgespec_server.verifier import Verifier
from edgespec_tui.cli import main
step = Verifier.step
Verifier.step = lambda self: step(self) and not time.sleep(float(sys.argv[1]))
sys.exit(main(sys.argv[2:]))
"""


@contextmanager
def run_daemon(model, *flags, port=0, delay_s=0.01, keep=lambda line: True, env=None):
    """Yields the process, with its `port`, and as `log` the lines that `keep` wants."""
    command = [sys.executable, "-c", _SLOW, str(delay_s), "serve", model, "--threads", "1"]
    with subprocess.Popen(
        [*command, "--port", str(port), *flags], stderr=subprocess.PIPE, text=True, env=env
    ) as daemon:
        try:
            daemon.port = int(next(filter(None, map(_port_in, daemon.stderr))))
            daemon.log = []
            lines = filter(keep, map(json.loads, daemon.stderr))
            reader = threading.Thread(target=lambda: daemon.log.extend(lines))
            reader.start()
            yield daemon
        finally:
            daemon.kill()
        reader.join()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _port_in(line):
    return (found := re.search(r"wss?://\S+:(\d+)", line)) and found[1]
