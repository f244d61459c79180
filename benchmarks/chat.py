"""How the chat performs, measured on the real command in a pseudo-terminal.

python -m benchmarks.chat keys     # from a key to its echo, while a fast reply arrives
python -m benchmarks.chat speed    # decoding in the chat against `run`, with the default pair
"""

import fcntl
import json
import os
import pty
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from edgespec_engines.models.catalog import DEFAULT_TARGET
from edgespec_lab.prompts import BUILT_IN, read_prompts
from edgespec_protocols.wire.codec import decode, encode
from edgespec_protocols.wire.messages import Commit, Started, Welcome
from edgespec_tui.chat.history import Chat, Message
from edgespec_tui.chat.store import Store

EDGESPEC = Path(sys.executable).with_name("edgespec")
CODE = "```python\n" + "    total = sum(x**2 for x in range(10))  # squares\n" * 12 + "```\n\n"
PROSE = "Some **bold** words, `code` and a [link](https://example.com). " * 6 + "\n\n"
REPLY = "## Heading\n\n" + PROSE + "- an item of a list\n" * 6 + "\n" + CODE
TOKENS_PER_S = 200
NUM_KEYS = 300


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read(self, until=None, seconds=300):
        seen, deadline = b"", time.monotonic() + seconds
        while not (until and until.encode() in seen) and (left := deadline - time.monotonic()) > 0:
            if select.select([self._descriptor], [], [], left)[0]:
                seen = seen[-100:] + os.read(self._descriptor, 2**16)
        assert until is None or until.encode() in seen, f"{until!r} never showed"


@contextmanager
def chat(*flags):
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([EDGESPEC, "chat", *flags], **streams) as app:
        try:
            terminal = Terminal(ours)
            terminal.read("ready")
            yield terminal
        finally:
            app.kill()


def fast_verifier(socket):
    socket.recv()
    socket.send(encode(Welcome(1, "fast", 10**6, 2, (), "", (1 / TOKENS_PER_S,))))
    request_id, started = decode(socket.recv()).request_id, time.monotonic()
    socket.send(encode(Started(request_id, (0,), 0)))
    with suppress(ConnectionClosed):
        for index, text in enumerate(re.findall(".{1,4}", REPLY * 200, re.DOTALL)):
            time.sleep(max(started + index / TOKENS_PER_S - time.monotonic(), 0))
            socket.send(encode(Commit(request_id, (0,), text, 0, 0, 0)))


def keys(path):
    history, parent_id = Chat(), None
    for number in range(50):
        for role, text in [("user", f"Question {number}"), ("assistant", f"{number}\n\n{REPLY}")]:
            message = Message(role, text, finish_reason="stop", parent_id=parent_id)
            parent_id = history.add(message).id
    with closing(Store(path)) as store:
        store.save(history, history.branch())
    with serve(fast_verifier, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        with chat("--server", url, "--draft", "none", "--store", path) as terminal:
            for text, seconds in [("\x0f", 1), ("\r", 5), ("Go\r", 1)]:
                terminal.type(text)
                terminal.read(seconds=seconds)
            delays = []
            for index in range(NUM_KEYS):
                key, started = (
                    chr(0x4E00 + index),
                    time.perf_counter(),
                )  # nowhere else on the screen
                terminal.type(key)
                terminal.read(key)
                delays.append(1000 * (time.perf_counter() - started))
                terminal.read(seconds=0.1)
    cuts = statistics.quantiles(delays, n=100)
    print(
        f"ms: median {cuts[49]:.0f}, p95 {cuts[94]:.0f}, p99 {cuts[98]:.0f}, max {max(delays):.0f}"
    )


def speed(path):
    def in_run(prompt):
        output = subprocess.check_output([EDGESPEC, "run", prompt, "--json", *flags])
        return json.loads(output)["stats"]["tokens_per_s"]

    def in_chat(prompt):
        with chat("--store", path, *flags) as terminal:
            terminal.type(f"\x1b[200~{prompt}\x1b[201~")
            terminal.read(seconds=1)
            terminal.type("\r")
            terminal.read("○ done")
        return store.load(store.search()[0].id).messages[-1].details.tokens_per_s

    command = [EDGESPEC, "serve", DEFAULT_TARGET, "--port=0", "--threads=1", "--local-draft=none"]
    with closing(Store(path)) as store, subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            store.prefer("guess", True)  # the costlier way
            url = re.search(r"ws://\S+", daemon.stderr.readline().decode())[0]
            flags = ["--server", url, "--temperature", "0", "--max-tokens", "64"]
            ratios = []
            for number, prompt in enumerate(read_prompts(BUILT_IN)[:8]):
                order = (in_run, in_chat) if number % 2 else (in_chat, in_run)
                speeds = {way: way(prompt.text) for way in order}
                ratios.append(speeds[in_chat] / speeds[in_run])
                print(f"{prompt.group}: {ratios[-1]:.2f}", flush=True)
        finally:
            daemon.kill()
    print(f"chat over run: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"keys": keys, "speed": speed}[sys.argv[1]](Path(folder, "chats.db"))
