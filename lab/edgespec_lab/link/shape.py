"""The shape of an emulated link, and how it is spelled: `200`, `lte` or `lte,rtt=120,cut=30`."""

import math
from dataclasses import dataclass, fields, replace

from edgespec_protocols.errors import RequestError

_AMPLE_KBIT_S = 1000


@dataclass(frozen=True, slots=True)
class LinkShape:
    """A field that is 0 has no effect. Faults come at random, at the given mean intervals."""

    rtt: float = 0
    """In ms."""
    jitter: float = 0
    """The standard deviation of the RTT, in ms."""
    up: float = 0
    """In kbit/s."""
    down: float = 0
    stall: float = 0
    """Seconds between stalls of about a second, in which nothing moves and nothing is lost."""
    cut: float = 0
    """Seconds until a connection is cut."""
    freeze: float = 0
    """Seconds until a connection dies without a sign, as it does when a laptop sleeps."""
    idle: float = 0
    """Seconds of silence after which a connection is cut, as proxies do."""

    @property
    def slows_streaming(self) -> bool:
        """Whether even a plain reply would come slower than the verifier makes it."""
        is_narrow = 0 < self.down < _AMPLE_KBIT_S
        return is_narrow or any((self.stall, self.cut, self.freeze, self.idle))


PRESETS = {
    "lan": LinkShape(rtt=1, jitter=0.2),
    "wifi": LinkShape(rtt=20, jitter=10, up=20_000, down=50_000),
    "lte": LinkShape(rtt=70, jitter=30, up=5_000, down=20_000),
    "intercontinental": LinkShape(rtt=250, jitter=10, up=10_000, down=20_000),
}
_NAMES = [field.name for field in fields(LinkShape)]
_MAX_RTT_MS = 5000
_MIN_VALUE = 0.001


def parse_shape(text: str) -> LinkShape:
    """Read a preset or an RTT, with any changes after commas, or raise `RequestError`."""
    shape = LinkShape()
    for index, part in enumerate(text.lower().split(",")):
        name, _, value = part.strip().rpartition("=")
        if index == 0 and not name and value in PRESETS:
            shape = PRESETS[value]
        elif (name or "rtt") in _NAMES and (number := _number(value)) is not None:
            shape = replace(shape, **{name or "rtt": number})
        else:
            raise RequestError(
                f"{part!r} does not describe a link. Give an RTT in ms or one of "
                f"{', '.join(PRESETS)}, and then any of {', '.join(_NAMES)}, as in lte,cut=30."
            )
    if not shape.jitter <= shape.rtt <= _MAX_RTT_MS:
        raise RequestError(
            f"The link {text!r} needs an RTT of at most {_MAX_RTT_MS} ms, and no less than its "
            "jitter."
        )
    return shape


def label(text: str) -> str:
    return f"{text} ms" if _number(text) is not None else text


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if value == 0 or _MIN_VALUE <= value < math.inf else None
