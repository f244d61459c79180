"""Every package that we import is named in pyproject.toml, and not left to come with another."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]
SOURCES = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
SCRIPTS = ["tests", "benchmarks"]
OURS = {Path(folder).name for folder in SOURCES + SCRIPTS}
EXTRAS = PROJECT["optional-dependencies"]
USERS_EXTRAS = EXTRAS.keys() - {"dev", "fuzz"}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def find_undeclared(folders, extras):
    """Return each such module, with a file that imports it."""
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    # A module that is not installed is taken to have its package's name, as all but this one do.
    packages = {"llama_cpp": ["llama-cpp-python"], **packages_distributions()}
    return {
        module: path
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        for module in set(imported_modules(path)) - OURS - sys.stdlib_module_names
        if declared.isdisjoint(map(canonicalize_name, packages.get(module, [module])))
    }


@pytest.mark.parametrize(
    ("folders", "extras"), [(SOURCES, USERS_EXTRAS), (SCRIPTS, EXTRAS)], ids=["sources", "scripts"]
)
def test_every_import_is_declared(folders, extras):
    assert find_undeclared(folders, extras) == {}


def test_an_import_is_found_out_if_it_is_missing_indirect_or_only_for_development(tmp_path):
    code = "import json, numpy.linalg, no_such, pytest\ndef late():\n    from h11 import Data\n"
    (tmp_path / "module.py").write_text(code)
    assert find_undeclared([tmp_path], USERS_EXTRAS).keys() == {"no_such", "pytest", "h11"}


def test_every_source_folder_is_a_package_since_import_linter_skips_the_others():
    folders = {
        folder
        for package in SOURCES
        for path in (ROOT / package).rglob("*.py")
        for folder in path.parents
        if folder.is_relative_to(ROOT / package)
    }
    assert len(folders) > len(SOURCES)
    assert {folder for folder in folders if not (folder / "__init__.py").exists()} == set()
