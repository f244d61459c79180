"""`edgespec serve`: the verifier daemon."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path

from edgespec_engines.backends.torch.parallel.launch import find_launch
from edgespec_engines.interface import Extent
from edgespec_engines.loading import prepare, prepare_target
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.machine.gpu import explain_idle_card
from edgespec_engines.machine.installed import require
from edgespec_engines.models.catalog import AUTO, DEFAULT_TARGET
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.errors import EdgespecError, RequestError, VerifierError
from edgespec_protocols.tasks import spawn
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_server.daemon.access import Access, Keys
from edgespec_server.daemon.listener import Daemon, Listener, cannot_listen
from edgespec_server.daemon.tls import Tls
from edgespec_server.telemetry.logs import start_logging
from edgespec_server.verify.settings import ALL_SOURCES, VerifierSettings
from edgespec_server.verify.verifier import Verifier
from edgespec_tui.arguments.shared import UNSTATED_CONTEXT, choose_local_draft
from edgespec_tui.config import read_text
from edgespec_tui.output.progress import show_progress

logger = logging.getLogger("edgespec_server")

_MAX_DOWN_S = 60
_CHAT_TOKENS = 2000


def main(args: Namespace) -> None:
    if not args.model:
        raise RequestError(f"Name a model to serve, as in `edgespec serve {DEFAULT_TARGET}`.")
    if (launch := find_launch(args.tensor_parallel)) and launch.rank > 0:
        _follow(args)
    if args.tls_key and not args.tls_cert:
        raise RequestError("--tls-key goes with a certificate. Add --tls-cert.")
    keys = Keys([key for keys in args.api_key or () for key in keys.split(",")], args.api_key_file)
    origins = [origin.rstrip("/") for origin in args.allow_origin or ()]
    access = Access(keys, origins, args.max_connections, args.max_requests)
    tls = Tls(args.tls_cert, args.tls_key) if args.tls_cert else None
    is_public = _is_public(args.host, args.port)
    if is_public and not (keys.are_required or args.allow_anonymous):
        raise RequestError(
            f"On {args.host!r}, anyone who reaches this machine could use the model. "
            "Add --api-key or --api-key-file, or else --allow-anonymous."
        )
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload must not end a daemon that loads
    start_logging()
    _raise_file_limit()
    with ExitStack() as models, asyncio.Runner() as runner:  # the last pass ends before its model
        listener = Listener()
        runner.run(listener.open(args.host, args.port, tls.context if tls else None))
        try:
            with _running_aside(runner.get_loop()):
                verifier = models.enter_context(closing(_load(args)))
        except BaseException:
            runner.run(listener.close())
            raise
        gc.freeze()  # or each full collection would stall a pass on the libraries' objects
        warnings = [explain_idle_card(verifier.engine.placement)]
        length = verifier.engine.capacity.context_length
        if args.context is not UNSTATED_CONTEXT and length < args.context:
            warnings.append(
                f"The context has {length:,} tokens, not {args.context:,}. It is limited by "
                "--cache-tokens, or else by the model."
            )
        if is_public and not tls:
            warnings.append("Keys and prompts travel in the clear. Add --tls-cert, or a TLS proxy.")
        runner.run(_serve(listener, verifier, args, access, tls, warnings))


def _follow(args: Namespace) -> None:
    """Be one of torchrun's further ranks. Of the flags, only those for the target apply."""
    start_logging()
    require("torch", args.model)
    from edgespec_engines.backends.torch.parallel.follower import follow

    num_ranks = args.tensor_parallel
    prepare_own = partial(prepare, args.model, args.dtype, engine=args.engine, num_ranks=num_ranks)
    follow(num_ranks, prepare_own, args.threads or num_cores())


@contextmanager
def _running_aside(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Run the loop on a thread meanwhile. Loading needs the main one, where Ctrl-C can stop it."""
    thread = threading.Thread(target=loop.run_forever, name="health")
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def _load(args: Namespace) -> Verifier:
    local_draft = choose_local_draft(args)
    settings = VerifierSettings(
        context_length=0 if args.context is UNSTATED_CONTEXT else args.context,
        cache_tokens=args.cache_tokens or 0,
        token_latency_s=args.token_latency and args.token_latency / 1000,
        recommended_draft=None if args.recommend == "none" else args.recommend or AUTO,
        chat_template=args.chat_template and _read_template(args.chat_template),
        sources=ALL_SOURCES if local_draft != "none" else ["retrieval"] if args.retrieval else [],
    )
    if find_launch(num_ranks := args.tensor_parallel):
        require("torch", args.model)
        from edgespec_engines.backends.torch.parallel.group import join

        join(num_ranks)  # before the download, so that a rank which is lost meanwhile is missed
    log_once = cache(logger.info)
    with (
        show_progress("Loading and profiling the model")
        if sys.stderr.isatty()
        else nullcontext(lambda label, _done, _total: log_once("%s", label))
    ) as progress:
        model = prepare_target(
            args.model, local_draft, args.dtype, progress, args.engine, num_ranks
        )
        return Verifier.load(model, args.threads or num_cores(), settings)


def _read_template(path: Path) -> str:
    """It is tried here, where the file's name is known and no model has loaded yet."""
    source, probe = read_text(path), "Is anyone there?"
    try:
        shows_chat = probe in ChatTemplate(source or " ").render([ChatMessage("user", probe)])
    except EdgespecError as error:
        raise RequestError(f"{path}: {str(error).rstrip('.')}. Correct it.") from None
    if not shows_chat:
        raise RequestError(
            f"{path} shows no messages. Give a file that holds just a Jinja template."
        )
    return source


async def _serve(
    listener: Listener,
    verifier: Verifier,
    args: Namespace,
    access: Access,
    tls: Tls | None,
    warnings: list[str | None],
) -> None:
    terminated, loop = asyncio.Event(), asyncio.get_running_loop()

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # another rank may pass its own on, later
        with suppress(RuntimeError):  # Ctrl-C has closed the loop
            loop.call_soon_threadsafe(terminated.set)

    signal.signal(signal.SIGTERM, terminate)
    with suppress(NotImplementedError, AttributeError):  # on Windows
        loop.add_signal_handler(signal.SIGHUP, _reload, tls)
    async with listener.serving(verifier, access) as daemon:
        host = f"[{args.host}]" if ":" in args.host else args.host
        logger.info(
            "Serving %s on %s (%s; %.0f ms a plain step). %s",
            verifier.engine.name,
            f"{'wss' if tls else 'ws'}://{host}:{daemon.port}",
            verifier.engine.placement,
            1000 * verifier.cost.seconds(1),
            _describe_room(verifier),
        )
        for warning in filter(None, warnings):
            logger.warning("%s", warning)
        watchdog = spawn(_exit_if_it_stays_down(daemon), lambda _: os._exit(1))
        try:
            await terminated.wait()
        finally:
            # From here Ctrl-C ends the process. Unwinding would free the engine under its pass.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        watchdog.cancel()
        await daemon.drain(args.drain_timeout)


def _describe_room(verifier: Verifier) -> str:
    engine, capacity = verifier.engine, verifier.engine.capacity

    def count_users(length: int) -> int:
        counts = range(1, verifier.batch.max_running + 1)
        needs = (engine.footprint([Extent(0, 0, length)] * count) for count in counts)
        return sum(need <= capacity.cache_tokens for need in needs)

    context, chat = capacity.context_length, min(_CHAT_TOKENS, capacity.context_length // 2)
    return (
        f"The KV cache has {capacity.cache_tokens:,} tokens, and a context {context:,}. "
        f"Users at once: {count_users(context)} with a whole context, "
        f"or {count_users(chat)} with {chat:,} tokens each"
    )


async def _exit_if_it_stays_down(daemon: Daemon) -> None:
    """A supervisor can then start it afresh. An orderly exit would wait for the stuck pass."""
    down_s = 0
    while down_s < _MAX_DOWN_S:
        await asyncio.sleep(1)
        down_s = 0 if daemon.is_healthy else down_s + 1
    logger.critical("The verifier has been dead or stuck for %d s. Exiting", down_s)
    os._exit(1)


def _reload(tls: Tls | None) -> None:
    try:
        if tls:
            tls.reload()
            logger.info("The certificate was reloaded")
    except VerifierError as error:
        logger.error("The certificate stays as it was. %s", error)


def _is_public(host: str, port: int) -> bool:
    try:
        found = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, error) from None
    return not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _raise_file_limit() -> None:
    """The usual 1,024 would be fewer connections than one key may have."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
