import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

import edgespec
from edgespec import Client
from edgespec_server.verify.settings import ALL_SOURCES
from edgespec_tui.arguments import build_parser
from edgespec_tui.cli import main
from edgespec_tui.commands import serve
from edgespec_tui.output.terminal import write_reply
from tests.daemons import run_daemon
from tests.harness import CHAT, converse, plain_reply, script, spy_on, wait_until
from tests.pretend import pretend_missing, pretend_nvidia_smi
from tests.styles import STYLES

EDGESPEC = Path(sys.executable).with_name("edgespec")
PROMPT = CHAT[0].content


def type_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))


def test_serve_and_run_work_as_two_processes(verifier, target_path, draft_path):
    command = [EDGESPEC, "serve", target_path, "--port", "0", "--api-key", "k", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            url = re.search(r"ws://\S+", daemon.stderr.readline())[0]
            flags = f"--server {url} --api-key k --draft {draft_path} --seed 5 --max-tokens 30"
            output = subprocess.check_output([EDGESPEC, "run", PROMPT, "--json", *flags.split()])
        finally:
            daemon.terminate()
        assert daemon.wait() == 0
        log = [json.loads(line) for line in daemon.stderr]
    assert [line["message"] for line in log] == ["A request ended", "Draining", "Drained"]
    assert log[0].items() >= {"key": "key 1", "outcome": "length", "reply_tokens": 30}.items()
    assert log[0]["request"] == f"{log[0]['connection']}-0"
    reply = json.loads(output)
    assert reply["token_ids"] == plain_reply(verifier.engine, seed=5, max_tokens=30)
    assert reply.keys() == {"text", "token_ids", "finish_reason", "seed", "stats"}
    assert reply["stats"].keys() >= {
        *("ttft_s", "decode_s", "verify_passes", "drafted_tokens", "accepted_tokens"),
        *("bytes_up", "bytes_down", "rtt_ms"),
    }


def test_run_reads_standard_input_and_prints_just_the_text(url, monkeypatch, capsys):
    flags = f"--server {url} --draft none --seed 1 --max-tokens 9".split()
    assert main(["run", PROMPT, "--json", "--logprobs", "2", *flags]) == 0
    reply = json.loads(capsys.readouterr().out)
    assert [len(one["top"]) for one in reply["logprobs"]] == [2] * 9
    type_in(monkeypatch, PROMPT.encode("utf-8-sig"))
    assert main(["run", *flags]) == 0
    assert capsys.readouterr() == (reply["text"] + "\n", "")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run hi --model ./missing", "no file or folder './missing'"),
        ("serve {model} --host 0.0.0.0", "or else --allow-anonymous"),
        ("serve {model} --api-key-file missing", "Cannot read the keys"),
        ("serve {model} --api-key a,", "key 2 is not"),
        ("serve {model} --tls-cert {model}", "Cannot use the certificate"),
        ("run hi --server {url} --ca-file x --draft none", "Use wss://"),
        ("serve", "Name a model"),
        ("serve {model} --local-draft none --dspark head", "Leave one out"),
        ("gateway --port {port}", "Address already in use"),
        ("chat", "needs a terminal"),
        ("serve missing.gguf", "no file or folder 'missing.gguf'"),
        ("run hi --server nowhere --draft none", "Use ws://HOST:PORT"),
        ("run hi --server {url} --dtype q8", "a server has its own"),
        ("run hi --temperature -1", "temperature is -1.0"),
        ("run hi --draft-duty 0", "between 0.01 and 1"),
        ("bench --link 5g", "does not describe a link"),
        ("simulate --traces missing.json", "Cannot read the traces"),
        ("run hi --logprobs 1", "Add --json"),
        ("serve missing.gguf --port {port}", "Address already in use"),  # before the model
        ("run hi --server wss://127.0.0.1:{port} --draft none", "without --tls-cert, use ws://"),
        ("run hi --server http://127.0.0.1:{port}/v1 --draft none", "A gateway is for editors"),
        ("run hi --server http://127.0.0.1:{port} --draft none", "Use ws://127.0.0.1:"),
        ("run hi --json-schema {{,}}", "The schema is not JSON at line 1, column 2"),
        ("serve {model} --host 127.0..1", "Cannot listen on 127.0..1"),
        ("bench --prompts missing.jsonl", "Cannot read the prompts"),
    ],
)
def test_a_mistake_gets_one_line_and_status_1(url, target_path, capsys, command, message):
    port = url.rpartition(":")[2]
    assert main(command.format(url=url, model=target_path, port=port).split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_run_keeps_reasoning_out_of_its_output(url, verifier, capsys):
    prompts = script(verifier, "<think>Hm.</think>Yes.")
    assert main(["run", "hi", "--system", "Be brief.", "--server", url, "--draft", "none"]) == 0
    assert capsys.readouterr() == ("Yes.\n", "Hm.\n\n")
    assert prompts[0].startswith("<|im_start|>system\nBe brief.")


def test_help_loads_no_library():
    code = "import sys, edgespec_tui.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "rich", "textual", "asyncio", "msgspec"} & set(loaded)


def test_run_is_quiet_when_its_reader_leaves(url, verifier):
    spy_on(verifier.engine, delay_s=0.02)
    command = [EDGESPEC, "run", "hi", "--server", url, "--draft", "none"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.read(1)
        run.stdout.close()
        assert (run.wait(), run.stderr.read()) == (141, b"")


def test_control_sequences_never_reach_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write_reply("a\x1b]0;title\x07\x9b\tb\n")
    assert capsys.readouterr().out == "a]0;title\tb\n"


def test_an_empty_key_does_not_open_the_daemon(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "model", "--api-key", ""])
    assert "the key is empty" in capsys.readouterr().err


def test_ctrl_c_keeps_the_verified_part_of_a_reply(url, verifier):
    inputs = spy_on(verifier.engine, delay_s=0.05)
    command = [EDGESPEC, "run", "hi", "--server", url, "--draft", "none", "--seed", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        wait_until(lambda: len(inputs) > 8)
        run.send_signal(signal.SIGINT)
        out, err = run.communicate()
    assert (run.returncode, err, json.loads(out)["finish_reason"]) == (130, b"", "cancelled")


def test_ctrl_c_while_a_model_loads_is_not_lost(target_path, monkeypatch):
    from edgespec_engines.backends.llama import native

    signals = [signal.SIGINT]
    monkeypatch.setattr(
        native.logger, "debug", lambda *_: signals and os.kill(os.getpid(), signals.pop())
    )
    assert main(["serve", str(target_path), "--port", "0"]) == 130


def test_ctrl_c_again_and_again_never_frees_the_engine_under_its_pass(target_folder):
    code = (
        "import sys, time\n"
        "from edgespec_engines.backends.cpu.engine import CpuEngine\n"
        "from edgespec_server.verify.verifier import Verifier\n"
        "from edgespec_tui.cli import main\n"
        "CpuEngine.close = lambda _: print('freed', flush=True)\n"
        "Verifier.step = lambda _: time.sleep(60)\n"
        "main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, "serve", target_folder, "--port", "0", "--engine", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as daemon:
        assert any(b"Serving" in line for line in daemon.stderr)
        while daemon.poll() is None:
            time.sleep(0.2)
            daemon.send_signal(signal.SIGINT)
        assert daemon.communicate() == (b"", b"")


def test_run_keeps_to_a_schema_a_pattern_or_a_grammar(url, tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"const": ["é"]}', "utf-16")
    (tmp_path / "grammar").write_text('start: "a"\r\n  | "a"\r\n', "utf-8-sig")
    run = ["run", PROMPT, "--server", url, "--draft", "none"]
    for flag, value, reply in (
        ("--json-schema", tmp_path / "schema.json", '["é"]'),
        ("--json-schema", '{"const": 7}', "7"),
        ("--regex", "x/y", "x/y"),
        ("--grammar", tmp_path / "grammar", "a"),
    ):
        assert (main([*run, flag, str(value)]), capsys.readouterr().out) == (0, f"{reply}\n")
    assert main([*run, "--regex", "x{9}", "--max-tokens", "2"]) == 1
    assert "cut off" in capsys.readouterr().err


def test_a_schema_s_syntax_error_names_its_file_and_line(tmp_path, capsys):
    (path := tmp_path / "schema.json").write_text('{\r\n  "type": "object",\r\n  oops\r\n}')
    assert main(["run", "hi", "--json-schema", str(path)]) == 1
    assert f"{path} is not JSON at line 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["run", "owner/model", "Why not?"], "edgespec run --model owner/model 'Why not?'"),
        (["run", "qwen3:8b", "hi"], "edgespec run --model qwen3:8b hi"),
        (["run", "why", "is", "it", "so?"], "edgespec run 'why is it so?'"),
        (["chat", "owner/model"], "--model owner/model"),
        (["run", "hi", "--bogus"], "unrecognized arguments: --bogus"),
    ],
)
def test_a_model_in_place_of_a_prompt_gets_the_right_command(capsys, words, advice):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert advice in capsys.readouterr().err


def test_a_wrong_key_is_told_from_none(start_daemon, verifier, capsys):
    run = f"run hi --draft none --server {start_daemon(verifier, 'right')}".split()
    assert (main(run), main([*run, "--api-key", "wrong"])) == (1, 1)
    none, wrong = capsys.readouterr().err.splitlines()
    assert ("none was given" in none, "does not accept this API key" in wrong) == (True, True)


@pytest.mark.parametrize("key", [None, "secret"])
def test_a_gateway_is_not_taken_for_a_verifier(url, start_gateway, capsys, key):
    assert main(f"run hi --draft none --server ws://127.0.0.1:{start_gateway(url, key)}".split())
    assert "what answers there is a gateway" in capsys.readouterr().err


def test_an_editor_that_calls_the_verifier_is_sent_to_the_gateway(start_daemon, verifier):
    base = start_daemon(verifier, "key").replace("ws:", "http:")
    with httpx2.Client(base_url=base, trust_env=False) as editor:
        answers = editor.post("/v1/chat/completions", json=["x" * 10**6]), editor.get("/v1/models")
        answers += (editor.post("/health", json={}),)
    assert [one.status_code for one in answers] == [400, 404, 400]
    assert all("edgespec gateway --server" in one.text for one in answers)


def test_an_idle_card_is_reported_wherever_a_verifier_starts(
    target_folder, tmp_path, monkeypatch, capsys
):
    pretend_nvidia_smi(monkeypatch, tmp_path, "NVIDIA L4, 580.65.06")
    flags, idle = (
        f"--model {target_folder} --engine cpu --draft none".split(),
        "machine's NVIDIA L4",
    )
    assert main(["run", "hi", "--max-tokens", "1", *flags]) == 0
    assert idle in capsys.readouterr().err
    assert main(["doctor", *flags]) == 0
    assert idle in capsys.readouterr().out
    command = [EDGESPEC, "serve", target_folder, "--port", "0", "--engine", "cpu", "--dtype", "q8"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        serving, warning = daemon.stderr.readline(), daemon.stderr.readline()
        daemon.terminate()
    assert ("(cpu engine, CPU, q8; " in serving, idle in warning) == (True, True)


def test_the_version_is_the_package_s(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"edgespec {edgespec.__version__}\n"


def test_each_command_s_help_ends_in_an_example_that_parses():
    parser, parsers = build_parser()
    for name, command in parsers.items():
        program, *words = shlex.split(command.format_help().splitlines()[-1])
        assert (program, parser.parse_args(words).command) == ("edgespec", name)


def test_models_says_what_fits_and_what_is_downloaded(monkeypatch, capsys):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=8e9))
    monkeypatch.setattr("edgespec_tui.commands.models.find_cached", lambda name: "135M" in name)
    pretend_missing(monkeypatch, "llama")
    assert main(["models"]) == 0
    default, *others, remedy = capsys.readouterr().out.split("\n\n")
    (qwen3,) = (one for one in others if one.startswith("Qwen3:"))
    assert "both fit" in default
    assert ["downloaded" in line for line in default.splitlines()] == [False, False, True]
    assert "only the draft model fits" in qwen3
    assert qwen3.endswith("Q4_K_M (needs llama)\n  draft   1.2 GB  Qwen/Qwen3-0.6B")
    assert "Install it with: " in remedy


def test_run_switches_thinking_off_and_caps_it(serve, capsys):
    url, prompts = serve(STYLES["json"], "abcdefgh")
    flags = ["--server", url, "--draft", "none", "--json", "--max-tokens", "20"]
    assert main(["run", "Go.", "--think", "off", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "abcdefgh"
    assert prompts[0].endswith("</think>\n\n")
    assert main(["run", "Go.", "--think", "on", "--max-thinking-tokens", "3", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["reasoning"] == "abc"


def test_serve_takes_another_template(target_path, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_bytes("{{ messages[0].content }}\r\n!".encode("utf-8-sig"))
    with (
        run_daemon(target_path, "--chat-template", str(path), delay_s=0) as daemon,
        Client(f"ws://127.0.0.1:{daemon.port}", draft=None) as client,
    ):
        assert client.chat("abc", max_tokens=1).usage.prompt_tokens == len("abc\n!")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("{% if %}", "not valid Jinja"), ("", "shows no messages"), ("{{ a.b.c }}", "undefined")],
)
def test_a_bad_template_is_refused_before_a_model_loads(tmp_path, capsys, text, complaint):
    (path := tmp_path / "own.jinja").write_text(text)
    assert main(["serve", "no/such-model", "--port", "0", "--chat-template", str(path)]) == 1
    assert re.search(f"own.jinja.*{complaint}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "sources", "has_model"),
    [
        ("", ALL_SOURCES, False),
        ("--retrieval", ALL_SOURCES, False),
        ("--local-draft none", [], False),
        ("--local-draft none --retrieval", ["retrieval"], False),
        ("--local-draft {draft}", ALL_SOURCES, True),
    ],
)
def test_serve_chooses_what_drafts_on_the_verifier(
    target_path, draft_path, flags, sources, has_model
):
    command = f"serve {target_path} --threads 1 {flags.format(draft=draft_path)}"
    with closing(serve._load(build_parser()[0].parse_args(command.split()))) as verifier:
        assert (verifier.sources.names, bool(verifier.sources.model)) == (sources, has_model)
        assert converse(verifier, max_tokens=20).tokens == plain_reply(
            verifier.engine, max_tokens=20
        )
