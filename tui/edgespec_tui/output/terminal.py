"""Writing to a terminal: results on standard output, everything else on standard error."""

import logging
import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drop the characters that a terminal would obey."""
    return _CONTROLS.sub("", text)


def say(message: str, end: str = "\n") -> None:
    """Tell the user something, apart from the output."""
    print(printable(message), end=end, file=sys.stderr, flush=True)


def write_reply(text: str) -> None:
    """Stream a model's text. A pipe gets it unchanged; a terminal must not obey it."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


class Notices(logging.Handler):
    """Shows what the client logs, on a new line, since a reply may be half way through one."""

    def emit(self, record: logging.LogRecord) -> None:
        say(f"\nedgespec: {self.format(record)}")
