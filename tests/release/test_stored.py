"""What users stored with the release opens whole."""

import json
import shutil
from contextlib import closing

import msgspec
import pytest

from edgespec_engines.files import no_progress
from edgespec_engines.loading import prepare, prepare_target
from edgespec_lab.sim.traces import read_traces
from edgespec_protocols.messages import ChatMessage
from edgespec_tui.arguments import build_parser
from edgespec_tui.chat.export import export
from edgespec_tui.chat.store import Store
from edgespec_tui.cli import main
from edgespec_tui.config import configure
from tests.harness import converse, make_drafter, make_verifier, plain_reply
from tests.release.conftest import STORED

CHAT, OPTIONS = [ChatMessage("user", "Count to 7.")], {"temperature": 0, "max_tokens": 16}


def holds(new, old):
    """A later release may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_the_chats_open_and_export_as_they_did(tmp_path):
    with closing(Store(shutil.copy(STORED / "chats.db", tmp_path / "chats.db"))) as store:
        (entry,) = store.search("bergen")
        path = export(store.load(entry.id), str(tmp_path / "export.json"))
        assert store.preferences() == {"theme": "nord"}
    assert holds(json.loads(path.read_bytes()), json.loads((STORED / "export.json").read_bytes()))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run", {"server": "ws://192.168.1.20:8765", "api_key": "KEY", "stop": ["END", "FIN"]}),
        ("chat", {"system": "Answer briefly.", "allow_tool": ["weather"], "temperature": 0.6}),
        ("chat --profile train", {"server": None, "draft_duty": 0.5}),
        ("gateway", {"port": 9001}),
        ("serve", {"model": "owner/model", "context": 4096, "retrieval": True, "api_key": None}),
    ],
)
def test_the_config_means_what_it_did(command, expected):
    parser, parsers = build_parser()
    words = [*command.split(), "--config", str(STORED / "config.toml")]
    args = parser.parse_args(words)
    configure(args, words[1:], parsers)
    assert {name: getattr(args, name) for name in expected} == expected


def test_the_traces_replay(capsys):
    path = STORED / "traces.json"
    assert holds(json.loads(msgspec.json.encode(read_traces(path))), json.loads(path.read_bytes()))
    flags = ["--link", "20", "--step", "40", "--json"]
    assert main(["simulate", "--traces", str(path), *flags]) == 0
    assert json.loads(capsys.readouterr().out)[0]["edgespec"] > 1


def test_the_distilled_drafter_is_still_of_use(open_engine, stored_target):
    verifier = make_verifier(open_engine(stored_target))
    drafter = make_drafter(open_engine(prepare(str(STORED / "distilled"), is_draft=True)))
    transcript = converse(verifier, drafter, CHAT, **OPTIONS)
    assert transcript.tokens == plain_reply(verifier.engine, CHAT, **OPTIONS)
    assert transcript.num_accepted >= 5


def test_the_dspark_drafter_is_still_of_use(open_engine):
    model = prepare_target(str(STORED / "target"), str(STORED / "dspark"), "f32", no_progress, None)
    verifier = make_verifier(open_engine(model))
    transcript = converse(verifier, None, CHAT, **OPTIONS)
    assert transcript.tokens == plain_reply(verifier.engine, CHAT, **OPTIONS)
    assert transcript.num_accepted >= 5
