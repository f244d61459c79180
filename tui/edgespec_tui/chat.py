"""`edgespec chat`: a line at a time."""

import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

from edgespec import BusyError, Client, Reply, RequestError, VerifierError
from edgespec_tui.connect import connect, read_options, report_draft_problem
from edgespec_tui.terminal import say, write_reply

with suppress(ImportError):
    import readline  # noqa: F401  # gives `input` line editing and history


def main(args: Namespace) -> None:
    options = read_options(args)
    history: list[dict[str, str]] = []
    with connect(args) as client:
        say(f"{client.model}. Ctrl-C stops a reply, /new starts afresh, Ctrl-D leaves.")
        while (line := _read_line()) is not None:
            if line == "/new":
                history = []
            elif line:
                chat = [*history, {"role": "user", "content": line}]
                if reply := _answer(client, chat, options):
                    history = [*chat, {"role": "assistant", "content": reply.text}]


def _read_line() -> str | None:
    try:
        return input("\n> " if sys.stdin.isatty() else "").strip()
    except UnicodeDecodeError:
        say("edgespec: that line is not valid text in this terminal's encoding.")
        return ""
    except EOFError:
        say("")
        return None


def _answer(client: Client, chat: list[dict[str, str]], options: dict[str, Any]) -> Reply | None:
    """Stream a reply. Returns None if there is none, and the chat can go on without this turn."""
    try:
        stream = client.stream(chat, **options)
        with suppress(KeyboardInterrupt):
            for chunk in stream:
                write_reply(chunk.text)
        stream.cancel()
    except (RequestError, BusyError, VerifierError) as error:
        is_full = isinstance(error, RequestError) and len(chat) > 1
        say(f"edgespec: {error}" + (" /new starts afresh." if is_full else ""))
        return None
    write_reply("\n")
    reply, stats = stream.reply, stream.reply.stats
    rest = f" ({stats.state}: {stats.reason})" if stats.reason else ""
    say(
        f"[{stats.reply_tokens} tokens, {stats.tokens_per_s:.1f}/s, "
        f"{stats.accepted_tokens} from drafts{rest}, {reply.finish_reason}]"
    )
    report_draft_problem(client, reply)
    return reply if reply.token_ids else None
