"""What was written against the release keeps working, and so do its clients and verifiers."""

import json
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from openai import OpenAI

from edgespec import Client
from edgespec_tui.cli import main
from tests.daemons import run_daemon
from tests.release.conftest import STORED
from tests.release.surface import describe_surface

EXPECTED = json.loads((STORED / "program.json").read_text())


def run_program(daemon, draft, environment=None):
    program, url = Path(__file__).with_name("program.py"), f"ws://127.0.0.1:{daemon.port}"
    return json.loads(
        subprocess.check_output([sys.executable, program, url, draft], env=environment)
    )


@pytest.fixture(scope="module")
def today(stored_target):
    with run_daemon(stored_target, "--api-key", "key", delay_s=0.002) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def released(stored_target, released_environment):
    flags = "--api-key", "key"
    with run_daemon(stored_target, *flags, delay_s=0.002, env=released_environment) as daemon:
        yield daemon


def test_every_released_name_argument_and_flag_is_still_there():
    assert set((STORED / "surface.txt").read_text().splitlines()) - describe_surface() == set()


def test_a_program_gets_the_replies_that_the_release_gave_it(today):
    assert run_program(today, STORED / "distilled") == EXPECTED


def test_the_released_client_works_with_today_s_verifier(today, stored_draft, released_environment):
    assert run_program(today, stored_draft, released_environment) == EXPECTED


def test_today_s_client_works_with_the_released_verifier(released, stored_draft):
    assert run_program(released, stored_draft) == EXPECTED
    with Client(f"ws://127.0.0.1:{released.port}", api_key="key", draft=None) as client:
        assert client.runs_on is None


def test_a_script_finds_the_keys_of_run_s_json(today, capsys):
    flags = f"--server ws://127.0.0.1:{today.port} --api-key key --draft none --seed 0"
    assert main(["run", "Count.", "--json", "--max-tokens", "12", *flags.split()]) == 0
    reply = json.loads(capsys.readouterr().out)
    assert reply.keys() >= {"text", "finish_reason", "seed"}
    assert reply["token_ids"] == EXPECTED["at once"][0]
    assert reply["stats"].keys() >= {"tokens_per_s", "speedup", "ttft_s", "accepted_tokens"}


def test_the_verifier_has_the_released_routes_and_metrics(today, released):
    def visit(daemon):
        with httpx2.Client(base_url=f"http://127.0.0.1:{daemon.port}", trust_env=False) as http:
            statuses = [
                http.get(one).status_code for one in ("/health", "/health/live", "/metrics")
            ]
            lines = http.get("/metrics", headers={"Authorization": "Bearer key"}).text.splitlines()
        return statuses, {
            line for line in lines if line.startswith("# TYPE") and "_created" not in line
        }

    (statuses, metrics), (old_statuses, old_metrics) = visit(today), visit(released)
    assert statuses == old_statuses == [200, 200, 401]
    assert len(old_metrics) > 20
    assert old_metrics - metrics == set()


def test_the_gateway_has_the_released_routes(stored_target, start_gateway):
    with run_daemon(stored_target, delay_s=0) as daemon:
        port = start_gateway(f"ws://127.0.0.1:{daemon.port}")
        api = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        chat = {"model": "any", "messages": [{"role": "user", "content": "Count."}], "seed": 0}
        whole = api.chat.completions.create(**chat, max_tokens=12)
        chunks = api.chat.completions.create(**chat, max_tokens=12, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert (whole.usage.completion_tokens, whole.choices[0].message.content) == (12, streamed)
        completion = api.post("/completions", body={"prompt": "Once", "seed": 1}, cast_to=object)
        assert completion["usage"]["completion_tokens"] == 16
        assert [model.id for model in api.models.list()] == ["target"]
