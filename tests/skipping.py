"""A pytest plug-in that skips a test, with the reason, if it needs an engine that is missing."""

import pytest

from edgespec_engines.machine.installed import MODULES, MissingEngineError, is_installed

# Found once, so that a test which only pretends to lack an engine can still fail.
_MISSING = [part for part in MODULES if not is_installed(part)]


def _skip_if_for_a_missing_part(error):
    for part in _MISSING:
        is_named = isinstance(error, MissingEngineError) and error.engine == part
        if is_named or (isinstance(error, ModuleNotFoundError) and _is_of(part, error.name)):
            pytest.skip(f"needs {part}, which is not installed", allow_module_level=True)


def _is_of(part, module):
    return (module or "").partition(".")[0] in MODULES[part]


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_for_a_missing_part(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        _skip_if_for_a_missing_part(error)
        _skip_if_for_a_missing_part(error.__context__)  # where the test expected another error
        raise


pytest_runtest_setup = pytest_runtest_call
