"""`edgespec serve`: the verifier daemon."""

import asyncio
import logging
import signal
from argparse import Namespace
from contextlib import suppress

from edgespec_engines.catalog import DEFAULT_TARGET
from edgespec_engines.cores import num_cores
from edgespec_engines.loading import prepare
from edgespec_protocols.errors import RequestError
from edgespec_server.daemon import listen
from edgespec_server.verifier import Verifier
from edgespec_tui.progress import show_progress
from edgespec_tui.terminal import say


def main(args: Namespace) -> None:
    if not args.model:
        raise RequestError(f"Name a model to serve, as in `edgespec serve {DEFAULT_TARGET}`.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # websockets would log a traceback for every port scan.
    logging.getLogger("websockets").setLevel(logging.CRITICAL)
    with show_progress("Loading and profiling the model") as progress:
        model = prepare(args.model, args.dtype, progress, engine=args.engine)
        verifier = Verifier.load(
            model,
            args.threads or num_cores(),
            args.context,
            args.cache_tokens,
            args.token_latency and args.token_latency / 1000,
        )
    verifier.retrieves = args.retrieval
    if args.recommend:
        verifier.draft = None if args.recommend == "none" else args.recommend
    asyncio.run(_serve(verifier, args))


async def _serve(verifier: Verifier, args: Namespace) -> None:
    terminated = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    async with listen(verifier, args.host, args.port, args.api_key) as port:
        host = f"[{args.host}]" if ":" in args.host else args.host
        say(
            f"Serving {verifier.engine.name} on ws://{host}:{port} "
            f"({1000 * verifier.cost.seconds(1):.0f} ms a plain step)"
        )
        await terminated.wait()
