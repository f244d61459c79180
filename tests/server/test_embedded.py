"""Where an embedded verifier runs the draft model, and with how many threads."""

from contextlib import closing
from dataclasses import replace

import pytest

from edgespec_engines.loading import prepare
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_server import embedded
from edgespec_server.embedded import Cores, load_embedded
from tests.harness import converse

CORES = Cores(total=3, verifier=2, draft=1)


@pytest.fixture
def pair(target_folder):
    model = prepare(str(target_folder), engine="cpu")
    return replace(model, draft=model)


@pytest.mark.parametrize(("fewer_threads_s", "is_inside"), [(20, True), (10.0001, False)])
def test_the_draft_model_runs_where_a_step_is_faster_and_a_prefill_has_all_cores(
    pair, monkeypatch, fewer_threads_s, is_inside
):
    time_pass = embedded.time_pass

    def timed(engine, size):
        time_pass(engine, size)
        return 10 if engine.threads == CORES.total else fewer_threads_s

    monkeypatch.setattr(embedded, "time_pass", timed)
    verifier, core_speedup = load_embedded(pair, CORES)
    with closing(verifier):
        assert bool(verifier.sources.model) == is_inside
        assert 1 <= core_speedup <= (1 if is_inside else 1.5)
        engine, forward, threads = verifier.engine, verifier.engine.forward, []
        engine.forward = lambda inputs: threads.append(engine.threads) or forward(inputs)
        converse(verifier, None, [ChatMessage("user", "Hi")], max_tokens=8)
    assert (threads[0], threads[-1]) == (3, 3 if is_inside else 2)


def test_a_draft_model_that_does_not_load_is_left_to_the_client(pair, tmp_path):
    verifier, _ = load_embedded(replace(pair, draft=replace(pair.draft, path=tmp_path)), CORES)
    with closing(verifier):
        assert (verifier.sources.model, verifier.engine.threads) == (None, CORES.verifier)
