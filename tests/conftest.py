import asyncio
import gc
import itertools
import os
import signal
import socket
import threading
from contextlib import ExitStack

import openai
import pytest
import uvicorn
from hypothesis import settings

from edgespec import AsyncClient
from edgespec._gateway.app import make_app
from edgespec._runtime.background_loop import BackgroundLoop
from edgespec_engines.interface import Capacity
from edgespec_engines.loading import load, prepare
from edgespec_engines.machine.installed import is_installed
from edgespec_engines.models.files import Model
from edgespec_server.daemon.access import Access, Keys
from edgespec_server.daemon.listener import Listener
from tests import tiny
from tests.harness import make_verifier, script, spy_on

pytest_plugins = ["tests.moved", "tests.skipping"]

# Tests run side by side, and on tiny models further threads would only spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = False
if is_installed("torch"):
    import torch

    torch.set_num_threads(1)
    HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # Triton then runs its kernels' source on the CPU
    os.environ["TRITON_INTERPRET"] = "1"

gc.set_threshold(20_000)  # the default of 700 costs the simulated runs a twentieth of their time


def pytest_runtest_setup(item):
    gc.collect()
    gc.freeze()  # or every full collection walks all of torch, and each model imported since
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA card")


settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Also keeps the user's own settings out."""
    for name in [name for name in os.environ if name.startswith("EDGESPEC_")]:
        del os.environ[name]
    base = tmp_path_factory.getbasetemp()  # the workers share one, to compile each kernel once
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    cache.mkdir(exist_ok=True)
    (cache / "config.toml").touch()
    os.environ.update(EDGESPEC_CACHE_DIR=str(cache), EDGESPEC_CONFIG=str(cache / "config.toml"))


@pytest.fixture(scope="session")
def make_gguf(tmp_path_factory, _private_cache):
    """Builds a tiny float32 model from the arguments of `tiny.write_model`."""
    root, numbers = tmp_path_factory.mktemp("models"), itertools.count()

    def make(**arguments):
        folder = tiny.write_model(root / str(next(numbers)) / "tiny", **arguments)
        return prepare(str(folder), "f32", engine="llama").path

    return make


@pytest.fixture(scope="session")
def target_path(make_gguf):
    return make_gguf()


@pytest.fixture(scope="session")
def draft_path(make_gguf):
    return make_gguf(noise=0.08)


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("folder") / "tiny")


@pytest.fixture(params=["cpu", "llama", "torch", "mlx"])
def target_model(request, target_folder):
    """The weights of `target_path`, on each engine in turn."""
    return prepare(str(target_folder), "f32", engine=request.param)


@pytest.fixture
def open_engine():
    with ExitStack() as engines:

        def open_(
            model,
            context_length=tiny.CONTEXT_LENGTH,
            max_nodes=48,
            cache_tokens=0,
            max_sequences=6,
            max_batch=64,
        ):
            capacity = Capacity(context_length, cache_tokens, max_sequences, max_nodes, max_batch)
            model = model if isinstance(model, Model) else prepare(str(model))
            engine = load(model, capacity, threads=1)
            engines.callback(engine.close)
            return engine

        yield open_


@pytest.fixture
def verifier(open_engine, target_path):
    return make_verifier(open_engine(target_path))


@pytest.fixture(scope="session")
def roomy_path(make_gguf):
    return make_gguf(max_position_embeddings=2048)


@pytest.fixture
def roomy_verifier(open_engine, roomy_path):
    return make_verifier(open_engine(roomy_path, 2048))


@pytest.fixture
def start_daemon(open_engine):
    """Serves a verifier on loopback, from a thread of this process, and returns its URL."""
    with ExitStack() as stack:
        loop = BackgroundLoop()
        stack.callback(loop.close)

        def start(verifier, api_key=None, tls=None, **access):
            access.setdefault("keys", Keys([api_key] if api_key else []))
            listener = Listener()
            loop.run(listener.open("127.0.0.1", 0, tls))
            listening = listener.serving(verifier, Access(**access))
            daemon = loop.run(listening.__aenter__())
            stack.callback(lambda: loop.run(listening.__aexit__(None, None, None)))
            return f"{'wss' if tls else 'ws'}://127.0.0.1:{daemon.port}"

        yield start


@pytest.fixture
def url(start_daemon, verifier):
    return start_daemon(verifier)


@pytest.fixture
def start_gateway(start_daemon, draft_path):
    """Serves a gateway with a draft model, from a thread of this process, and returns its port."""
    with ExitStack() as stack:

        def start(url, key=None, origins=(), **settings):
            client = asyncio.run(AsyncClient(url, draft=str(draft_path), draft_threads=1).connect())
            stack.callback(lambda: asyncio.run(client.close()))
            assert client.draft_problem is None
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            app = make_app(client, {}, key, origins, **settings)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return listener.getsockname()[1]

        yield start


@pytest.fixture
def serve(open_engine, make_gguf, start_daemon):
    """Serves a model with a template. Returns its URL and, if it is to say texts, its prompts."""

    def serve_(template, *texts, added=None, delay_s=0):
        model = make_gguf(template=template, added=added, max_position_embeddings=2048)
        verifier = make_verifier(open_engine(model, 2048))
        spy_on(verifier.engine, delay_s)
        return start_daemon(verifier), script(verifier, *texts) if texts else None

    return serve_


@pytest.fixture
def connect(start_gateway):
    """Returns OpenAI's client for a gateway in front of a verifier."""
    return lambda url: openai.OpenAI(
        base_url=f"http://127.0.0.1:{start_gateway(url)}/v1", api_key="-", max_retries=0
    )
