"""Who answers in benchmarks.peers. Each yields a function from a prompt to its reply's figures."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from benchmarks.daemon import over_link, serve
from benchmarks.llama import llama_server
from edgespec_lab.bench.peers import Peer
from edgespec_lab.link.shape import parse_shape
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage

OPTIONS = {"seed": 0, "temperature": 0, "max_tokens": 64}
PACKAGE_FOLDERS = ("", "protocols", "engines", "server", "lab", "tui")
# It uses the public interface alone, so any release can run it.
CLIENT = """
import dataclasses, json, sys, edgespec
arguments, options = json.loads(sys.argv[1])
with edgespec.Client(**arguments) as client:
    print(flush=True)
    for line in sys.stdin:
        reply = client.chat(json.loads(line), **options)
        print(json.dumps(dataclasses.asdict(reply.stats) | {"text": reply.text}), flush=True)
"""


@contextmanager
def client(checkout=None, **arguments):
    """A `Client` in a process of its own, of this checkout or of another."""
    environment = None
    if checkout:
        paths = (str(Path(checkout, name).resolve()) for name in PACKAGE_FOLDERS)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = sys.executable, "-P", "-c", CLIENT, json.dumps([arguments, OPTIONS])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def ask(text):
            print(json.dumps(text), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        if not process.stdout.readline():
            sys.exit(f"The client did not start with {arguments}.")
        yield ask


@contextmanager
def remote(model, flags, link, **arguments):
    """A client of `edgespec serve`, over an emulated link."""
    with (
        serve(model, *flags.split()) as url,
        over_link(url, link) as near,
        client(server=near, **arguments) as ask,
    ):
        yield ask


@contextmanager
def llama(llama_cpp, model, kind, flags, link):
    """llama-server, over an emulated link."""
    with llama_server(llama_cpp, model, kind, flags) as url:
        peer, shape = Peer.parse(f"llama={url}"), parse_shape(link)

        def ask(text):
            reply = asyncio.run(peer.ask([ChatMessage("user", text)], Options(**OPTIONS), shape))
            return asdict(reply.stats) | {"text": reply.text}

        yield ask
