"""The entry point: run one command, and turn what goes wrong into a message and an exit status."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from edgespec_protocols.errors import EdgespecError
from edgespec_tui.arguments import CONFIGURED_COMMANDS, build_parser, explain_extra
from edgespec_tui.output.terminal import say


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser, parsers = build_parser()
    args, extra = parser.parse_known_args(argv)
    if extra:
        parsers[args.command].error(explain_extra(args, extra))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold what the locale cannot
    try:
        if args.command in CONFIGURED_COMMANDS:
            from edgespec_tui.config import configure

            configure(args, argv[1:], parsers)
        # Each command loads only the libraries that it needs.
        importlib.import_module(f"edgespec_tui.commands.{args.command}").main(args)
        sys.stdout.flush()
    except EdgespecError as error:
        say(f"edgespec: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python flushes standard output once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
