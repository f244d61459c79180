"""Files that we derive and can make again: kernels, converted models, profiles and listings."""

import errno
import functools
import getpass
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from edgespec_engines.models.fingerprint import fingerprint
from edgespec_protocols.errors import ModelError

logger = logging.getLogger("edgespec")

NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def cache_folder() -> Path:
    return Path(os.environ.get("EDGESPEC_CACHE_DIR") or platformdirs.user_cache_dir("edgespec"))


def cached_file(name: str, make: Callable[[Path], object]) -> Path:
    """Return the file of this name, having `make` write it if it is missing or damaged.

    A seal beside the file holds its fingerprint, so damage is found before a library maps the file
    and crashes. Raises `ModelError`.
    """
    if _is_whole(path := cache_folder() / name):
        return path
    path = writable_path(name)
    try:
        with FileLock(_lock_of(path)):
            if not _is_whole(path):  # another process may have made it meanwhile
                _make_and_seal(path, make)
    except OSError as error:
        raise _cannot_write(path.parent, error) from None
    return path


def writable_path(name: str) -> Path:
    """Return a file's place in the cache, or a spare one if that is read-only.

    Raises `ModelError`.
    """
    path = cache_folder() / name
    try:
        _check_writable(path)
    except OSError as error:
        problem = _cannot_write(path.parent, error)
        if error.errno not in NOT_WRITABLE:
            raise problem from None
        try:
            path = _spare_folder() / name
            _check_writable(path)
        except OSError:
            raise problem from None
    return path


def describe_spare() -> str:
    """Return what to tell a user whose cache is read-only."""
    return (
        f"The cache folder {cache_folder()} cannot be written, so {_spare_folder()} stands in for "
        "it until the system clears that. Set EDGESPEC_CACHE_DIR to a folder of your own."
    )


def _check_writable(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    for own in (_lock_of(path), _seal_of(path)):  # a run under sudo leaves these to root
        if own.exists() and not os.access(own, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def _spare_folder() -> Path:
    """We load code from it, so no other user may have made it, or be able to write to it."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"edgespec-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if os.name == "posix" and (found.st_uid != user or found.st_mode != stat.S_IFDIR | 0o700):
        raise PermissionError(folder)
    return folder


def _is_whole(path: Path) -> bool:
    with suppress(OSError, ModelError):
        return _seal_of(path).read_bytes() == fingerprint(path, "").encode()
    return False


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _make_and_seal(path: Path, make: Callable[[Path], object]) -> None:
    if not path.is_relative_to(cache_folder()):
        _warn_once(describe_spare())
    # The name is fixed, so the next attempt overwrites whatever a killed one left.
    partial = path.with_name(f"{path.name}.partial")
    try:
        make(partial)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        _seal_of(path).write_text(fingerprint(path, ""))
    finally:
        partial.unlink(missing_ok=True)


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def _cannot_write(folder: Path, error: OSError) -> ModelError:
    remedy = "Check its permissions" if error.errno in NOT_WRITABLE else "Make room there"
    return ModelError(
        f"Cannot write to the cache in {folder}: {error.strerror or error}. "
        f"{remedy}, or set EDGESPEC_CACHE_DIR to another folder."
    )
