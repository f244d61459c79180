"""Two ranks against one. Ranks last as long as their leader's process, so all cases share one."""

import json
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch

from edgespec import Client
from edgespec_engines.backends.torch.experts import run_experts
from edgespec_engines.backends.torch.parallel.group import join, least_of_ranks
from edgespec_engines.backends.torch.parallel.launch import find_launch
from edgespec_engines.backends.torch.parallel.lifeline import Lifeline
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare, prepare_target
from edgespec_engines.models.files import no_progress
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.errors import ModelError
from edgespec_server.verify.verifier import Verifier
from edgespec_tui.cli import main
from tests import tiny
from tests.daemons import free_port, run_daemon
from tests.engines.families import configure, on_torch, write_family
from tests.engines.heads.mtp_reference import write_with_mtp
from tests.engines.test_engine import grow
from tests.harness import CHAT, converse, make_verifier, plain_reply, wait_until
from tests.ranks import serve_several

CAPACITY = Capacity(tiny.CONTEXT_LENGTH, 1024, max_sequences=6, max_nodes=48, max_batch=128)
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "a"}


@pytest.fixture(scope="module")
def on_leader(_private_cache):
    """Calls a function in the leader's process, whose ranks are on CPUs."""
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, os.putenv, ("CUDA_VISIBLE_DEVICES", "")) as leader:
        yield lambda function, *arguments: leader.submit(function, *arguments).result()


def split(folder, dtype="f32"):
    return closing(load(prepare(str(folder), dtype, num_ranks=2), CAPACITY, 2))


def whole(folder, dtype="f32"):
    return closing(load(on_torch(folder, dtype), CAPACITY, 1))


def serve_on_both(folder, dtype):
    with whole(folder, dtype) as one, split(folder, dtype) as two:
        expected = serve_several(one, 10).replies
        return expected, serve_several(two, 10, expected), str(two.placement)


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("llama", "f32", {"tie_word_embeddings": True, "vocab_size": tiny.VOCAB_SIZE + 1}),
        ("qwen2", "f32", {"num_key_value_heads": 1, "intermediate_size": 97}),
        ("qwen3_moe", "f32", {}),
        ("deepseek_v3", "f32", {}),
        ("qwen3_5_moe_text", "f32", {}),
        ("llama", "bf16", {"attention_bias": True, "mlp_bias": True}),
        ("gpt_oss", "bf16", {}),
    ],
)
def test_two_ranks_give_the_tokens_of_one(on_leader, tmp_path, family, dtype, changes):
    write_family(tmp_path, family, **changes)
    expected, outcome, placement = on_leader(serve_on_both, tmp_path, dtype)
    assert outcome.replies == expected
    assert min(outcome.num_accepted, outcome.num_rejected, outcome.num_preemptions) > 0
    assert outcome.largest_batch == 3
    assert placement == f"torch engine, CPU, 2 ranks, {dtype}"


def run_every_operation(open_, folder):
    """With nodes below cached nodes, and more orders than one frame has room for."""
    rng, tree = random.Random(0), DraftTree()
    with open_(folder) as engine:
        outputs = engine.forward([SequenceInput(0, range(5, 45), grow(tree, 20, rng))])
        path = max(tree.root.descendants(), key=lambda node: len(node.children)).path()
        engine.keep(0, path)
        tree.commit(*(node.token for node in path))
        for _ in range(300):
            assert (engine.fork(0, 1, 30), engine.rewind(1, 0)) == (30, 0)
        assert (engine.fork(0, 1, 30), engine.rewind(1, 17)) == (30, 17)
        inputs = [SequenceInput(0, nodes=grow(tree, 9, rng)), SequenceInput(1, [7])]
        return np.vstack([output.logits for output in [*outputs, *engine.forward(inputs)]])


def test_a_follower_repeats_every_operation(on_leader, target_folder):
    one, two = (on_leader(run_every_operation, open_, target_folder) for open_ in (whole, split))
    np.testing.assert_allclose(two, one, atol=1e-4)


def draft_on_leader(folder):
    target = prepare_target(str(folder), "auto", "f32", no_progress, None, num_ranks=2)
    with closing(load(target, CAPACITY, 2)) as two, whole(folder) as one:
        two.head = two._engine.head  # whose cost the harness sets
        transcript = converse(make_verifier(two), max_tokens=8)
        return transcript.tokens, plain_reply(one, max_tokens=8), transcript.num_drafted


def test_a_head_drafts_on_the_leader_alone(on_leader, tmp_path):
    write_with_mtp(tmp_path)
    tokens, expected, num_drafted = on_leader(draft_on_leader, tmp_path)
    assert (tokens, num_drafted > 0) == (expected, True)


def test_the_ranks_agree_only_on_what_they_load_together(on_leader):
    assert (least_of_ranks(7), on_leader(least_of_ranks, 7)) == (7, 7)


def recover(folder):
    with whole(folder) as one, split(folder) as two:
        with pytest.raises(AssertionError, match="has nodes below it"):  # on each rank
            two.forward([SequenceInput(0, [5], grow(DraftTree(), 2, random.Random(0)))] * 2)
        two.rewind(0, 0)
        return [engine.forward([SequenceInput(0, [5, 6])])[0].logits for engine in (one, two)]


def test_ranks_go_on_after_a_pass_that_fails_on_all(on_leader, target_folder):
    np.testing.assert_allclose(*on_leader(recover, target_folder), atol=1e-4)


def find_ranks(folder):
    with split(folder):
        return [os.getpid(), *(child.pid for child in psutil.Process().children())]


def test_ranks_listen_on_loopback_only(on_leader, target_folder):
    ranks = list(map(psutil.Process, on_leader(find_ranks, target_folder)))
    sockets = [one for rank in ranks for one in rank.net_connections() if one.status == "LISTEN"]
    assert (len(ranks), {one.laddr.ip for one in sockets}) == (2, {"127.0.0.1"})


def fail_alone():
    with patch.object(Lifeline, "fail", side_effect=ModelError) as end, pytest.raises(ModelError):
        join(2).fail_together(MemoryError("None left."))
    return end.call_args.args


def test_a_rank_that_fails_alone_ends_all(on_leader):
    assert on_leader(fail_alone) == ("MemoryError('None left.')",)


def serve_slowly(folder, port, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    step = Verifier.step
    Verifier.step = lambda self: step(self) and not time.sleep(0.01)
    main(f"serve {folder} --dtype f32 --threads 2 --port {port} --tensor-parallel 2".split())


def test_a_lost_rank_ends_the_daemon_and_its_reply_resumes_elsewhere(
    on_leader, verifier, target_folder, tmp_path
):
    """This must be the last case that has the ranks. tests/long/ranks.py has further ends."""
    _, follower = map(psutil.Process, on_leader(find_ranks, target_folder))
    port, log = free_port(), tmp_path / "log"
    with ThreadPoolExecutor(1) as aside:
        serving = aside.submit(on_leader, serve_slowly, target_folder, port, log)
        try:
            wait_until(lambda: log.exists() and "Serving" in log.read_text())
            client = Client(f"ws://127.0.0.1:{port}", draft=None)
            stream = client.stream(CHAT[0].content, seed=0, max_tokens=150)
            wait_until(lambda: stream.reply.token_ids)
        finally:
            follower.kill()
        assert isinstance(serving.exception(30), BrokenProcessPool)
    with client, run_daemon(target_folder, "--dtype", "f32", port=port, delay_s=0):
        list(stream)
    assert stream.reply.token_ids == plain_reply(verifier.engine, max_tokens=150)
    assert stream.reply.stats.reconnects == 1
    last = json.loads(log.read_text().splitlines()[-1])
    assert (last["level"], last["message"][:7]) == ("critical", "Rank 1 ")


@pytest.mark.parametrize(
    ("family", "changes", "num_ranks", "message"),
    [
        ("gpt2", {}, 2, "no plan to split .* Leave --tensor-parallel out"),
        ("llama", {}, 3, "4 attention heads, which 3 .* Use --tensor-parallel 2 or 4"),
        ("qwen2", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV heads.* 3 or 6"),
        ("gemma4_text", {}, 2, "1 KV head, which 2 .* Leave --tensor-parallel out"),
        ("mixtral", {"num_local_experts": 6}, 4, "6 experts .* Use --tensor-parallel 2\\."),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, 2, "Use the original weights"),
    ],
)
def test_what_cannot_be_split_is_refused_before_its_download(
    monkeypatch, family, changes, num_ranks, message
):
    config = configure(family, **changes).to_dict() | {"wrapper": None}
    monkeypatch.setattr("edgespec_engines.loading.locate", lambda _name, _, check: check(config))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ModelError, match=message):
        prepare("some/model", num_ranks=num_ranks)


@pytest.mark.parametrize(
    ("engine", "dtype", "message"),
    [
        ("cpu", None, "cpu engine cannot split"),
        ("mlx", None, "mlx engine cannot split"),
        (None, "q8", "not q8"),
        (None, "q4", "not q4"),
        (None, None, "needs a card, and torch finds 1"),
    ],
)
def test_settings_that_allow_no_ranks_are_refused(
    target_folder, monkeypatch, engine, dtype, message
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ModelError, match=message):
        prepare(str(target_folder), dtype, engine=engine, num_ranks=2)


def test_torchrun_must_have_started_the_ranks_that_are_asked_for(monkeypatch, target_path):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert find_launch(2) == (0, 1)
    for num_ranks in (1, 4):
        with pytest.raises(
            ModelError, match=f"WORLD_SIZE is 2, and --tensor-parallel is {num_ranks}"
        ):
            find_launch(num_ranks)
    with pytest.raises(ModelError, match="without torchrun"):
        prepare(str(target_path), num_ranks=2)
    monkeypatch.delenv("TORCHELASTIC_RUN_ID")
    assert find_launch(1) is None


def test_what_is_computed_for_another_rank_s_expert_is_ignored(tmp_path):
    """The fused kernel leaves those products as it finds their memory."""
    experts = write_family(tmp_path, "gpt_oss").model.layers[0].mlp.experts
    inputs, chosen = torch.randn(3, 64), torch.tensor([[0, 3], [3, 1], [2, 0]])
    shares = torch.rand(3, 2).masked_fill(chosen == 3, 0)

    def multiply(name, assigned, filler=0.0):
        products = (assigned[:, None] @ getattr(experts, name)[chosen.flatten()])[:, 0]
        return products.masked_fill(chosen.view(-1, 1) == 3, filler)

    expected = run_experts(experts, inputs, chosen, shares, multiply)
    experts._is_expert_parallel, experts.num_experts = True, 3
    found = run_experts(experts, inputs, chosen, shares, lambda *given: multiply(*given, torch.nan))
    assert torch.equal(found, expected)
