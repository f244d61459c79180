"""The daemon's log on standard error: a JSON object per line, or for a terminal, short lines."""

import json
import logging
import sys
from datetime import UTC, datetime

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message"}


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(is_for_people=sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("edgespec_server").setLevel(logging.INFO)
    # It would log a traceback for every port scan, and these may quote a request's headers.
    logging.getLogger("websockets").setLevel(logging.CRITICAL)


class _Formatter(logging.Formatter):
    """Writes a record with the facts that were passed as `extra`."""

    def __init__(self, *, is_for_people: bool) -> None:
        super().__init__()
        self._is_for_people = is_for_people

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        fields = {
            name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS
        }
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._is_for_people:
            pairs = "".join(
                f" {name}={json.dumps(one, default=str)}" for name, one in fields.items()
            )
            return f"{moment.astimezone():%H:%M:%S} {record.getMessage()}{pairs}\n{trace}".rstrip()
        head = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        return json.dumps(head | fields | ({"traceback": trace} if trace else {}), default=str)
