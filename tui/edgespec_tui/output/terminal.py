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
    """Shows what the client logs. By default it starts a line, as a reply may be within one."""

    def __init__(self, layout: str = "\nedgespec: %(message)s") -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(layout, "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
