import os
import subprocess
import sys
from pathlib import Path

import pytest

from edgespec_engines.loading import prepare

RELEASE = "7434c5a"  # 0.1
STORED = Path(__file__).with_name("stored")
_PACKAGE_FOLDERS = ("", "protocols", "engines", "server", "lab", "tui")


@pytest.fixture(scope="session")
def released_environment(tmp_path_factory):
    """Variables under which Python imports the release in place of this checkout."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in the clone's history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder / name) for name in _PACKAGE_FOLDERS),
        "PYTHONSAFEPATH": "1",
        "CXX": "false",  # its kernel needs OpenMP, so it runs on llama.cpp on any machine
    }
    code = "import edgespec, edgespec_server; print(edgespec.__file__, edgespec_server.__file__)"
    origins = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert origins.count(str(folder)) == 2
    return environment


@pytest.fixture(scope="session")
def stored_target():
    return prepare(str(STORED / "target"), "f32", engine="llama").path


@pytest.fixture(scope="session")
def stored_draft():
    return prepare(str(STORED / "distilled"), "f32", engine="llama").path
