"""Whatever we derived is rebuilt, and a cache that cannot be written stops nothing."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from edgespec_engines.backends.cpu.kernel import load_kernel
from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_engines.machine import disk_cache
from edgespec_engines.machine.disk_cache import cache_folder, cached_file
from edgespec_protocols.errors import ModelError

DAMAGES = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


def write(path):
    path.write_bytes(b"whole")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_conversion_is_made_again(folder, open_engine, target_folder, damage):
    path = prepare(str(target_folder), engine="llama").path
    path.write_bytes(DAMAGES[damage](whole := path.read_bytes()))
    model = prepare(str(target_folder), engine="llama")
    assert model.path.read_bytes() == whole
    assert open_engine(model).forward([SequenceInput(0, [5])])[0].logits.any()


def test_a_truncated_kernel_is_never_loaded(tmp_path):
    name = f"{load_kernel().name}.so"
    (tmp_path / "kernels").mkdir()
    for path in (cache_folder() / "kernels").glob(f"{name}*"):
        shutil.copy(path, tmp_path / "kernels")
    os.truncate(tmp_path / "kernels" / name, 9000)  # mapping this would end in SIGBUS
    code = (
        "from edgespec_engines.backends.cpu.kernel import load_kernel; print(load_kernel().lanes)"
    )
    environment = os.environ | {"EDGESPEC_CACHE_DIR": str(tmp_path)}
    lanes = subprocess.check_output([sys.executable, "-c", code], env=environment)
    assert int(lanes) == load_kernel().lanes


def test_a_file_is_made_once_and_a_failed_attempt_leaves_nothing(folder):
    with pytest.raises(ZeroDivisionError):
        cached_file("kind/file", lambda path: (write(path), 1 / 0))
    assert {path.suffix for path in folder.glob("kind/*")} <= {".lock"}
    assert cached_file("kind/file", write) == cached_file("kind/file", lambda _: 1 / 0)


def test_a_cache_that_cannot_be_written_has_a_private_stand_in(folder, caplog):
    folder.touch()  # root could write to a folder whatever its mode
    path = cached_file("kind/file", write)
    assert (path.read_bytes(), path.parents[1].stat().st_mode & 0o077) == (b"whole", 0)
    assert cached_file("kind/file", lambda _: 1 / 0) == path
    cached_file("kind/another", write)
    assert caplog.text.count(f"{folder} cannot be written") == 1


def test_a_lock_that_another_user_left_stops_nothing(folder, monkeypatch):
    cached_file("kind/file", write).write_bytes(b"")
    (folder / "kind" / "file.lock").touch()
    monkeypatch.setattr(os, "access", lambda path, _: path.suffix != ".lock")
    path = cached_file("kind/file", write)
    assert (path.read_bytes(), path.is_relative_to(folder)) == (b"whole", False)


def test_a_read_only_cache_still_gives_what_it_has(folder, monkeypatch):
    path = cached_file("kind/file", write)
    monkeypatch.setattr(disk_cache, "_check_writable", lambda _: 1 / 0)
    assert cached_file("kind/file", write) == path


def test_a_stand_in_that_others_could_write_to_is_not_used(folder):
    folder.touch()
    cached_file("kind/file", write).parents[1].chmod(0o777)
    with pytest.raises(ModelError, match=r"Cannot write to the cache.*EDGESPEC_CACHE_DIR"):
        cached_file("kind/file", write)


def test_a_full_disk_is_named(folder):
    def fill(_path):
        raise OSError(28, "No space left on device")

    with pytest.raises(ModelError, match=r"No space left on device\. Make room"):
        cached_file("kind/file", fill)
