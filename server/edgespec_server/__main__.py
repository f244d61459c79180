"""The embedded verifier: the real daemon, as a child of the program that uses it.

It reads one JSON line of settings, answers with one JSON line that holds its port or an error, and
exits when its standard input closes. The system closes that however the parent ends.
"""

import asyncio
import json
import os
import sys
import threading
from pathlib import Path

import msgspec

from edgespec_engines.models.files import Model
from edgespec_protocols.errors import EdgespecError
from edgespec_server.daemon.access import Access, Keys
from edgespec_server.daemon.listener import listen
from edgespec_server.embedded import Cores, load_embedded
from edgespec_server.verify.verifier import Verifier


def main() -> None:
    settings = json.loads(sys.stdin.readline() or sys.exit())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        model = msgspec.convert(settings["model"], Model, dec_hook=lambda _, path: Path(path))
        verifier, core_speedup = load_embedded(model, Cores(**settings["cores"]))
        asyncio.run(_serve(verifier, settings["api_key"], core_speedup))
    except EdgespecError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        _exit_with_parent()


async def _serve(verifier: Verifier, api_key: str, core_speedup: float) -> None:
    async with listen(verifier, "127.0.0.1", 0, Access(Keys([api_key]))) as daemon:
        facts = {"core_speedup": core_speedup, "has_draft_model": bool(verifier.sources.model)}
        print(json.dumps({"port": daemon.port, "facts": facts}), flush=True)
        await asyncio.Future()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)  # nothing needs saving, and a running pass should not be waited for


if __name__ == "__main__":
    main()
