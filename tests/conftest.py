import itertools
import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from edgespec._loop import BackgroundLoop
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare
from edgespec_server.daemon import listen
from tests import tiny
from tests.harness import make_verifier

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["EDGESPEC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def make_gguf(tmp_path_factory, _private_cache):
    """Builds a tiny float32 model from the arguments of `tiny.write_model`."""
    root, numbers = tmp_path_factory.mktemp("models"), itertools.count()

    def make(**arguments):
        folder = tiny.write_model(root / str(next(numbers)) / "tiny", **arguments)
        return prepare(str(folder), "f32")

    return make


@pytest.fixture(scope="session")
def target_path(make_gguf):
    return make_gguf()


@pytest.fixture(scope="session")
def draft_path(make_gguf):
    return make_gguf(noise=0.08)


@pytest.fixture
def open_engine():
    with ExitStack() as engines:

        def open_(path, context_length=tiny.CONTEXT_LENGTH, max_nodes=48, cache_tokens=None):
            capacity = Capacity(context_length, cache_tokens or context_length, 6, max_nodes, 64)
            engine = load(path, capacity, threads=1)
            engines.callback(engine.close)
            return engine

        yield open_


@pytest.fixture
def verifier(open_engine, target_path):
    return make_verifier(open_engine(target_path))


@pytest.fixture
def start_daemon(open_engine):
    """Serves a verifier on loopback, from a thread of this process, and returns its URL."""
    with ExitStack() as stack:
        loop = BackgroundLoop()
        stack.callback(loop.close)

        def start(verifier, api_key=None):
            daemon = listen(verifier, "127.0.0.1", 0, api_key)
            port = loop.run(daemon.__aenter__())
            stack.callback(lambda: loop.run(daemon.__aexit__(None, None, None)))
            return f"ws://127.0.0.1:{port}"

        yield start


@pytest.fixture
def url(start_daemon, verifier):
    return start_daemon(verifier)
