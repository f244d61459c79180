import asyncio
import json
import time

import msgspec
import pytest

from edgespec import RequestError, Stats
from edgespec_lab.bench.plan import plan
from edgespec_lab.bench.records import BenchSettings, Results, Run, Trial
from edgespec_lab.bench.runner import Bench
from edgespec_lab.bench.stop_and_wait import SwitchableVerifier, best_chain
from edgespec_lab.bench.summary import summarize
from edgespec_lab.link.relay import relay
from edgespec_lab.link.shape import LinkShape
from edgespec_lab.prompts import BUILT_IN, Prompt, draw, read_prompts
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_server.verify.settings import VerifierSettings
from edgespec_tui.cli import main
from tests.harness import FlatCost, converse

SETTINGS = BenchSettings(
    "t", "d", 1, 1, 64, ("50", "200"), (0.0,), (Prompt("a", "1"), Prompt("b", "2"))
)


def test_prompt_files_are_read_as_windows_saves_them(tmp_path):
    path = tmp_path / "prompts.jsonl"
    lines = ['\ufeff{"prompt": "é\u2028"}', "", '{"category": "coding", "turns": ["a", "b"]}']
    path.write_bytes("\r\n".join(lines).encode())
    assert read_prompts(path) == [Prompt("prompts", "é\u2028"), Prompt("mt_bench", "a")]


@pytest.mark.parametrize(
    "line",
    ["plain words", '{"text": "a"}', '{"prompt": 5}', '{"turns": []}', r'{"prompt": "\ud83d"}'],
)
def test_a_bad_prompt_line_is_named(tmp_path, line):
    (tmp_path / "p.jsonl").write_text('{"prompt": "fine"}\n' + line)
    with pytest.raises(RequestError, match=r"p\.jsonl:2 is not a prompt"):
        read_prompts(tmp_path / "p.jsonl")


def test_prompts_are_drawn_evenly_and_short_ones_first():
    sizes = [("a", 900), ("a", 30), ("a", 10), ("b", 800), ("b", 600), ("b", 700)]
    drawn = draw([Prompt(group, str(size)) for group, size in sizes], 4, int)
    assert [prompt.text for prompt in drawn] == ["30", "600", "10", "700"]
    groups = {prompt.group for prompt in draw(read_prompts(BUILT_IN), 5, len)}
    assert groups == {"chat", "code", "maths", "summary", "languages"}


def test_modes_are_interleaved_and_take_turns_going_first():
    trials = [(trial.prompt, trial.mode, int(trial.link)) for trial in plan(SETTINGS, ["edgespec"])]
    assert trials[:3] == [(0, "ar", 50), (0, "edgespec", 50), (0, "edgespec", 200)]
    assert trials[3:] == [(1, "edgespec", 50), (1, "ar", 50), (1, "edgespec", 200)]


def test_a_link_with_faults_gets_a_baseline_of_its_own():
    settings = msgspec.structs.replace(SETTINGS, links=("50", "lte", "lte,cut=9"))
    trials = [trial for trial in plan(settings, ["edgespec"]) if trial.prompt == 0]
    assert [trial.link for trial in trials if trial.mode == "ar"] == ["50", "lte,cut=9"]


def test_a_ratio_is_of_total_tokens_over_total_time():
    def run(prompt, mode, tokens, decode_s):
        stats = Stats(reply_tokens=len(tokens), ttft_s=2, decode_s=decode_s, verify_passes=3)
        return Run(Trial(prompt, mode, "50", 0.0), tokens, stats)

    runs = [run(0, "ar", [1] * 11, 10), run(1, "ar", [1] * 31, 30)]
    runs += [run(0, "edgespec", [1] * 11, 10), run(1, "edgespec", [2] * 31, 10)]
    _, row = summarize(Results(1, SETTINGS, runs))
    assert (row.tokens_per_s, row.ratio, row.ratio_interval) == (2, 2, (1, 3))
    assert (row.ratio_by_group, row.num_equal_to_ar) == ({"a": 1, "b": 3}, 1)
    assert (row.tokens_per_pass, row.ttft_ratio) == (10, 1)


def test_stop_and_wait_gets_the_length_that_suits_the_reply():
    cost = PassCost({1: 1.0, 9: 1.8})
    assert best_chain([False] * 20, cost, draft_s=0.1, rtt_s=0).length == 1
    assert best_chain([True, True, True, False] * 5, cost, draft_s=0.1, rtt_s=0).length == 3


async def test_the_relay_delivers_in_order_and_never_early():
    async def echo(reader, writer):
        writer.write(await reader.readexactly(100_000))
        writer.close()

    data = bytes(range(250)) * 400
    server = await asyncio.start_server(echo, "127.0.0.1", 0)
    async with server, relay(server.sockets[0].getsockname()[1], LinkShape(rtt=200)) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        started = time.monotonic()
        writer.write(data)
        assert await reader.read() == data
        assert time.monotonic() - started >= 0.19
        writer.close()


def test_an_interrupted_benchmark_resumes_and_reports(
    target_path, draft_path, tmp_path, monkeypatch, capsys
):
    output = tmp_path / "results.json"
    command = f"bench --model {target_path} --draft {draft_path} --output {output}".split()
    command += [
        "--num-prompts",
        "2",
        "--max-tokens",
        "16",
        "--link",
        "2",
        "--temperature",
        "0",
        "1",
    ]
    trials, run = [], Bench.run

    def interrupted_once(bench, trial):
        trials.append(trial)
        if len(trials) == 3:
            raise KeyboardInterrupt
        return run(bench, trial)

    monkeypatch.setattr(Bench, "run", interrupted_once)
    assert main(command) == 130
    assert main([*command, "--json"]) == 0
    assert (len(trials), len(set(trials))) == (17, 16)

    rows = {(row["mode"], row["temperature"]): row for row in json.loads(capsys.readouterr().out)}
    for temperature in (0, 1):
        assert rows["edgespec", temperature]["num_equal_to_ar"] == 2
        assert rows["stop-and-wait", temperature]["num_equal_to_ar"] == 2
        assert rows["stop-and-wait", temperature]["tokens_per_pass"] > 1
        assert rows["ar", temperature]["tokens_per_pass"] == 1
        assert rows["draft-alone", temperature]["num_equal_to_ar"] < 2
    runs = json.loads(output.read_text())["runs"]
    assert [run["stats"]["cached_tokens"] for run in runs[:2]] == [0, 0]

    assert main(command) == 0
    assert "Link 2 ms, temperature 1" in capsys.readouterr().out
    saved = output.read_bytes()
    assert main([*command, "--max-tokens", "8"]) == 1
    assert "differs in max_tokens" in capsys.readouterr().err
    assert main([*command, "--local-draft", "none"]) == 1
    assert "differs in local_draft" in capsys.readouterr().err
    assert output.read_bytes() == saved


def test_a_verifier_that_has_unlearnt_a_reply_guesses_it_as_badly_as_at_first(
    open_engine, target_path
):
    verifier = SwitchableVerifier(
        open_engine(target_path), FlatCost(24), VerifierSettings(), clock=lambda: 0.0
    )
    first, seen = (converse(verifier, temperature=0, max_tokens=40).num_accepted for _ in range(2))
    verifier.unlearn()
    assert converse(verifier, temperature=0, max_tokens=40).num_accepted == first < seen


def test_other_systems_are_measured_beside_ours(
    url, start_gateway, target_folder, tmp_path, capsys
):
    pytest.importorskip("torch")
    port, output = start_gateway(url, key="a secret"), tmp_path / "results.json"
    flags = f"--model {target_folder} --dtype f32 --draft {target_folder} --output {output}"
    flags += " --num-prompts 2 --max-tokens 30 --link 2 20 --modes edgespec transformers --json"
    assert main(["bench", *flags.split(), f"--peer=other=http://127.0.0.1:{port}/v1"]) == 1
    assert (
        "The peer other gave no whole reply (/v1/models answered with status 401"
        in capsys.readouterr().err
    )

    assert main(["bench", *flags.split(), f"--peer=other=http://a%20secret@127.0.0.1:{port}"]) == 0
    rows = {row["mode"]: row for row in json.loads(capsys.readouterr().out) if row["link"] == "2"}
    assert rows["other"]["num_equal_to_ar"] == rows["transformers"]["num_equal_to_ar"] == 2
    for name in ("other", "transformers"):
        ratio = rows["edgespec"]["tokens_per_s"] / rows[name]["tokens_per_s"]
        assert rows["edgespec"]["ratio_to_rivals"][name][0] == pytest.approx(ratio)
    runs = json.loads(output.read_text())["runs"]
    assert [run["stats"]["reply_tokens"] for run in runs if run["trial"]["peer"]] == [30, 30]
    assert "secret" not in output.read_text()
    assert "other" in (tmp_path / "results-plot.svg").read_text()


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        *((text, "a name and a URL") for text in ("x", "=http://h", "x=ws://h", "x=http://h:y")),
        ("ar=http://127.0.0.1:1", "'ar' is taken"),
    ],
)
def test_a_bad_peer_is_refused_before_any_model_loads(peer, message, capsys):
    assert main(["bench", "--model", "./nowhere", f"--peer={peer}"]) == 1
    assert message in capsys.readouterr().err
