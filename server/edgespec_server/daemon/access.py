"""Who may use the daemon: its keys, and what each has open."""

import hashlib
import hmac
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from edgespec_engines.models.catalog import DEFAULT_MAX_CONNECTIONS, DEFAULT_MAX_REQUESTS
from edgespec_protocols.errors import VerifierError
from edgespec_server.daemon.grammar_cache import GrammarCache
from edgespec_server.daemon.limits import DRAFT_RATE, KEY_RATE, Allowance
from edgespec_server.verify.calibration import Calibration

logger = logging.getLogger(__name__)

_KEY = re.compile(r"[!-+\--~]+")  # what survives in an HTTP header, but for the comma


@dataclass(eq=False, slots=True)
class Account:
    """All that goes by one key: its limits, its cached prompts and its sessions."""

    name: str
    """Stands for the key in the log."""
    is_revoked: bool = False
    num_connections: int = 0
    num_requests: int = 0
    num_background: int = 0
    """Of those requests."""
    num_unfinished_bytes: int = 0
    grammars: GrammarCache = field(default_factory=GrammarCache)
    frames: Allowance = field(default_factory=lambda: Allowance(KEY_RATE))
    drafts: Allowance = field(default_factory=lambda: Allowance(DRAFT_RATE))
    calibration: Calibration | None = None
    """The record of its drafts. No new request or connection wipes that clean."""


class Keys:
    """The accounts, by their keys. Those from a file can change while the daemon runs."""

    def __init__(self, keys: Iterable[str] = (), path: Path | None = None) -> None:
        """With neither keys nor a file, everyone is admitted. Raises `VerifierError`."""
        self._fixed = {_digest(key, f"key {n}"): f"key {n}" for n, key in enumerate(keys, 1)}
        self._path = path
        self._anonymous = None if self._fixed or path else Account("anonymous")
        self._accounts: dict[bytes, Account] = {}
        self._seen = self._loaded = self._read()
        self._load(self._loaded)
        if path and not self._accounts:
            raise VerifierError(f"{path} holds no keys. Write one on each line.")

    @property
    def are_required(self) -> bool:
        return self._anonymous is None

    def find(self, authorization: str) -> Account | None:
        """Return the account for an Authorization header, in a time that tells nothing of keys."""
        scheme, _, key = authorization.partition(" ")
        offered = hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
        found = [
            one for digest, one in self._accounts.items() if hmac.compare_digest(digest, offered)
        ]
        return found[0] if found and scheme.lower() == "bearer" else self._anonymous

    def refresh(self) -> None:
        """Take up a changed file once it is as at the last call, and so not half written."""
        try:
            data: bytes | str = self._read()
        except VerifierError as error:
            data = str(error)
        is_steady, self._seen = data == self._seen, data
        if is_steady and data != self._loaded:
            self._loaded = data
            try:
                self._load(data)
                logger.info("The keys were reloaded", extra={"keys": len(self._accounts)})
            except VerifierError as error:
                logger.error("The keys stay as they were. %s", error)

    def _read(self) -> bytes | str:
        try:
            return self._path.read_bytes() if self._path else b""
        except OSError as error:
            raise VerifierError(
                f"Cannot read the keys in {self._path}: {error.strerror}. Check the path."
            ) from None

    def _load(self, data: bytes | str) -> None:
        """`data` is the file, or why it could not be read."""
        if isinstance(data, str):
            raise VerifierError(data)
        names, earlier = self._fixed | dict(self._parse(data)), self._accounts
        self._accounts = {digest: earlier.pop(digest, Account("")) for digest in names}
        for digest, account in self._accounts.items():
            account.name = names[digest]
        for account in earlier.values():
            account.is_revoked = True

    def _parse(self, data: bytes) -> Iterator[tuple[bytes, str]]:
        lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
        for number, line in enumerate(lines, 1):
            key, *name = line.split(maxsplit=1) or ["#"]
            if not key.startswith("#"):
                label = "".join(name).strip(" \t#") or f"line {number}"
                yield _digest(key, f"line {number} of {self._path}"), label


@dataclass(frozen=True, slots=True)
class Access:
    """Who may connect, and how much each may have open."""

    keys: Keys = field(default_factory=Keys)
    origins: Collection[str] = ()
    """The web pages that may connect."""
    max_connections: int = DEFAULT_MAX_CONNECTIONS
    """Per key, as is the next."""
    max_requests: int = DEFAULT_MAX_REQUESTS


def _digest(key: str, place: str) -> bytes:
    if not _KEY.fullmatch(key):
        raise VerifierError(
            f"A key must be ASCII without spaces or commas, and {place} is not. Replace it."
        )
    return hashlib.sha256(key.encode()).digest()
