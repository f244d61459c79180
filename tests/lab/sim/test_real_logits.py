"""The simulator on a real pair of models, which are tiny here."""

import json
import random
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from edgespec_engines.interface import SequenceInput
from edgespec_engines.loading import prepare
from edgespec_lab.sim.crowd import speed_per_user
from edgespec_lab.sim.hardware import assumed_experts, assumed_local_drafter, assumed_verifier
from edgespec_lab.sim.memo import NUM_KEPT, key_after
from edgespec_lab.sim.memos import Memos, open_memo
from edgespec_lab.sim.speed import replay, server_side, speedups
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_tui.cli import main
from tests import tiny
from tests.harness import plain_reply, spy_on
from tests.lab.sim.helpers import good, gpu, make_traces

PROMPTS = ["Tell me the time.", "And now?"]


@pytest.fixture(scope="module")
def draft_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("draft") / "tiny", noise=0.08)


@pytest.fixture
def memos(target_folder, draft_folder, tmp_path):
    models = (prepare(str(one), "f32", engine="cpu") for one in (target_folder, draft_folder))
    with ExitStack() as stack:
        opened = [stack.enter_context(open_memo(one, 2, tmp_path, 1)) for one in models]
        yield Memos(*opened, PROMPTS, max_tokens=48, temperature=0)


def test_a_row_is_the_model_s_own_after_its_text_in_whatever_order_it_is_asked_for(
    memos, open_engine, target_folder
):
    memo, rng = memos.target, random.Random(0)
    engine = open_engine(prepare(str(target_folder), "f32", engine="cpu"))
    starts = [engine.tokenizer.encode_chat([ChatMessage("user", text)]) for text in PROMPTS]
    for _ in range(60):
        trunk = rng.choice(starts) + rng.choices((5, 6), k=rng.randrange(5))
        branches = [tuple(rng.choices((5, 6, 7), k=rng.randrange(4))) for _ in range(3)]
        keyed = {key_after(0, [*trunk, *one]): one for one in branches}
        memo.compute(trunk, keyed)
        for key, branch in keyed.items():
            (logits,) = engine.forward([SequenceInput(0, [*trunk, *branch])])[0].logits
            engine.rewind(0, 0)
            assert memo.rows[key]["tokens"].tolist() == np.argsort(-logits)[:NUM_KEPT].tolist()
            assert (memo.rows[key]["logits"] == logits[memo.rows[key]["tokens"]]).all()


def test_replies_are_the_target_s_and_a_full_memo_changes_no_figure(
    memos, open_engine, target_path
):
    setup = gpu("50", local_draft_seconds=assumed_local_drafter(5))
    first, inputs = replay(memos, setup), spy_on(memos.target.engine)
    second, engine = replay(memos, setup), open_engine(target_path)
    for text, one, again in zip(PROMPTS, first, second, strict=True):
        chat = [ChatMessage("user", text)]
        assert one.token_ids == plain_reply(engine, chat, temperature=0, max_tokens=48)
        assert (one.stats.decode_s, one.stats.drafted_tokens) == (
            again.stats.decode_s,
            again.stats.drafted_tokens,
        )
    assert inputs == []


def test_no_reply_learns_from_one_before_it(memos):
    first, second = replay(replace(memos, prompts=PROMPTS[:1] * 2), gpu(), drafts=False)
    assert first.stats.drafted_tokens == second.stats.drafted_tokens > 0
    assert first.stats.verify_passes == second.stats.verify_passes


def test_free_guesses_pay_on_any_link_and_are_charged_for(memos):
    assert speedups(memos, gpu("2000", local_sources=()), drafts=False).edgespec == pytest.approx(1)
    setup = gpu("2000", verify_seconds=(0.04,) * 33)
    result = speedups(memos, setup)
    assert result.tokens_per_pass > result.edgespec > 1.05


def test_further_nodes_cost_a_model_with_experts_much_and_then_ever_less():
    dense, experts = assumed_verifier(20), assumed_experts(20)
    assert experts[0] == pytest.approx(dense[0])
    assert 0.25 * dense[0] < experts[1] - experts[0] > 4 * (experts[32] - experts[31])
    traces, drafter = make_traces((good, 60)), assumed_local_drafter(2)
    assert server_side(traces, dense, drafter) > server_side(traces, experts, drafter) > 1


def test_each_of_more_users_gets_less_and_devices_drafts_add_to_that():
    traces, setup = (
        make_traces((good, 100), num_replies=3),
        gpu(verify_seconds=assumed_verifier(40, 128)),
    )
    few, many = (speed_per_user(traces, setup, count, drafts=False) for count in (2, 24))
    assert 25 >= few > 1.1 * many
    assert speed_per_user(traces, setup, 2, drafts=True) > 1.5 * few


def test_the_command_keeps_its_logits_for_the_next_run(
    target_folder, draft_folder, tmp_path, capsys
):
    models = f"--model {target_folder} --draft {draft_folder} --dtype f32 --threads 1"
    command = f"simulate --logits {tmp_path} {models} --num-prompts 2 --max-tokens 16 --step 20"
    command = [*command.split(), "--link", "10"]
    assert main([*command, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["edgespec"] > row["stop_and_wait"] > 0 < row["server_side"]
    assert main(command) == 0
    assert f"{row['edgespec']:.2f}x" in capsys.readouterr().out

    damaged, _ = tmp_path.glob("*.npz")
    damaged.write_text("no logits")
    for flags, complaint in [
        ([], "Delete it"),
        (["--engine", "llama"], "another engine"),
        (["--server", "ws://localhost:1"], "--server out"),
    ]:
        assert main([*command, *flags]) == 1
        assert complaint in capsys.readouterr().err
