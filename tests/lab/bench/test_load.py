import json
from types import SimpleNamespace

import pytest

from edgespec_lab.bench.load import records
from edgespec_lab.bench.load.calibration import expected_error
from edgespec_lab.bench.load.recording import record
from edgespec_lab.bench.load.records import Recording, Results, Run, Trial
from edgespec_lab.bench.load.replay_device import ReplayDevice, honest, silent
from edgespec_lab.bench.load.replay_verifier import FixedLengthVerifier, ReplayVerifier
from edgespec_lab.bench.load.run import run
from edgespec_lab.bench.load.summary import summarize
from edgespec_lab.bench.records import BenchSettings
from edgespec_lab.prompts import Prompt
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.wire.messages import Commit
from edgespec_server.verify.pace import Pace
from edgespec_server.verify.settings import VerifierSettings
from edgespec_tui.cli import main
from edgespec_tui.commands.bench import load as load_command
from tests.harness import chain, make_drafter

PROMPTS = tuple(Prompt("a", f"Question {number}") for number in range(4))
SETTINGS = BenchSettings("t", "d", 1, 1, 64, ("50",), (0.8,), PROMPTS)
CURVES = {
    "cpu": PassCost({1: 0.2, 6: 0.27, 7: 0.33, 12: 0.46, 64: 2.3}, 256),
    "gpu": PassCost({1: 0.1, 64: 0.13}, 256),
}


@pytest.fixture
def simulate(open_engine, target_path, make_gguf):
    """Runs trials on real passes of a tiny model, which take the time that a curve says."""

    def start(curve):
        engine = open_engine(
            target_path, cache_tokens=4000, max_nodes=128, max_sequences=24, max_batch=256
        )
        clock, forward = [0.0], engine.forward

        def timed(inputs):
            clock[0] += curve.seconds(sum(seq_input.size for seq_input in inputs))
            return forward(inputs)

        engine.forward = timed
        cost = PassCost({size: curve.seconds(size) for size in range(1, 257)})
        target = ReplayVerifier(
            SETTINGS, FixedLengthVerifier(engine, cost, VerifierSettings(), clock=lambda: clock[0])
        )
        drafter = make_drafter(open_engine(make_gguf(noise=0.04)), width=1)
        recordings = [
            Recording(
                one.prompt,
                0.8,
                one.token_ids,
                [[(0.005, data) for _, data in blocks] for blocks in one.drafts],
            )
            for one in record(target, drafter, [(prompt, 0.8) for prompt in range(4)])
        ]
        return lambda trials: summarize(
            Results(
                1,
                SETTINGS,
                recordings,
                [run(target, one, recordings, lambda: clock[0]) for one in trials],
            )
        )

    return start


@pytest.mark.parametrize("curve", CURVES)
def test_the_scheduler_keeps_up_with_the_best_fixed_choice_at_any_load(simulate, curve):
    _, comparisons = simulate(CURVES[curve])(
        records.plan([1, 4, 16], 2, ["edgespec", "fixed-length"], 128)
    )
    assert len(comparisons) == 6
    assert min(one.ratio for one in comparisons) >= 0.97
    assert [
        one.ratio > 1.15 for one in comparisons if (one.num_clients, one.baseline) == (4, "ar")
    ] == [True]


def test_the_slowest_user_pays_little_for_the_drafts_of_others(simulate, monkeypatch):
    play, begin = simulate(CURVES["cpu"]), ReplayDevice.__init__

    def some_silent(device, request, recording, drafts, *rest):
        begin(device, request, recording, drafts if recording.prompt else silent, *rest)

    def figures():
        (ar, ours), _ = play(records.plan([8], 1, ["edgespec"], 128))
        return ours.slowest_user_tokens_per_s / ar.slowest_user_tokens_per_s, ours.ratio

    monkeypatch.setattr(ReplayDevice, "__init__", some_silent)
    slowest, total = figures()
    assert slowest >= 0.9
    assert total > 1
    monkeypatch.setattr(Pace, "least_speedup", lambda *_: 0)
    assert figures()[0] < 0.9


def test_false_certainty_costs_the_others_at_most_5_percent(simulate):
    _, (comparison,) = simulate(CURVES["cpu"])(records.plan([4], 2, ["liar"], 128))
    assert 0.95 <= comparison.ratio != 1


def test_a_block_arrives_only_after_the_commit_it_follows_the_link_and_its_drafting():
    drafts = [[(0.1, chain(position, [7, 7]).pack())] for position in range(3)]
    drafts[0].append((5.0, chain(0, [8, 8]).pack()))
    arrived = []
    request = SimpleNamespace(receive=lambda block: arrived.append(block.position))
    device = ReplayDevice(request, Recording(0, 0, [7, 7, 7], drafts), honest, rtt_s=1, now=0)
    device.hear(Commit(0, (7,), "", 0, 0, 0), now=0.05)
    counts = []
    for now in (1.05, 1.15, 1.25, 100):
        device.advance(now)
        counts.append(len(arrived))
    assert counts == [0, 1, 2, 2]  # the slow block's branch was dead, and position 2 never came
    assert arrived == [0, 1]


def test_the_figures_of_a_run():
    runs = [
        Run(Trial(0, 2, "ar"), 4.0, [4, 4], [1.0] * 8, num_scored=8),
        Run(Trial(0, 2, "fixed-length", 1), 4.0, [6, 4], [0.8] * 10, num_scored=16),
        Run(Trial(0, 2, "fixed-length", 2), 4.0, [4, 2], [1.3] * 6, num_scored=24),
        Run(Trial(0, 2, "edgespec"), 2.0, [5, 1], [0.4] * 5 + [2.0], num_scored=8),
    ]
    (*_, row), comparisons = summarize(Results(1, SETTINGS, [], runs))
    assert (row.tokens_per_s, row.mean_user_tokens_per_s, row.slowest_user_tokens_per_s) == (
        3,
        1.5,
        0.5,
    )
    assert (row.token_latency_ms["p50"], row.wasted_share) == (400, 0.25)
    assert [(one.baseline, one.ratio) for one in comparisons] == [("ar", 1.5), ("fixed-1", 1.2)]


def test_errors_in_different_bins_do_not_cancel():
    assert expected_error([(0.5, True), (0.5, False)]) == 0
    assert expected_error([(0.25, True), (0.75, False)]) == 0.75


def test_an_interrupted_benchmark_resumes_reports_and_plots(
    target_path, draft_path, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("matplotlib")
    command = f"bench --model {target_path} --draft {draft_path} --output {tmp_path / 'r.json'}"
    command = f"{command} --num-prompts 2 --max-tokens 20 --link 0 --clients 1 3 --rounds 1".split()
    trials = []

    def interrupted_once(target, trial, recordings):
        trials.append(trial)
        if len(trials) == 3:
            raise KeyboardInterrupt
        return run(target, trial, recordings)

    monkeypatch.setattr(load_command, "run", interrupted_once)
    assert main(command) == 130
    assert main([*command, "--json"]) == 0
    assert (len(trials), len(set(trials))) == (15, 14)
    summary = json.loads(capsys.readouterr().out)
    wasted = {
        row["mode"]: row["wasted_share"] for row in summary["rows"] if row["num_clients"] == 3
    }
    assert (len(wasted), wasted["ar"]) == (7, 0)
    assert set(summary["calibration_errors"]) == {"all", "temperature 0", "chat", "code"}
    assert "fixed-8" in (tmp_path / "r-plot.svg").read_text()

    assert main(command) == 0
    assert "drafts are replayed" in capsys.readouterr().out
    assert main([*command, "--modes", "stop-and-wait"]) == 1
    assert "no mode 'stop-and-wait' with --clients" in capsys.readouterr().err
