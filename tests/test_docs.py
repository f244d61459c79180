"""The examples in the README and the docs, run against tiny models."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from edgespec._draft.drafter import Drafter
from edgespec_tui.arguments import CONFIGURED_COMMANDS, build_parser
from edgespec_tui.config import configure
from tests.edgespec.tools.test_tool_loop import calling
from tests.harness import converse, plain_reply, script
from tests.test_dependencies import SOURCES

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = "\n".join(page.read_text() for page in FILES)
SOURCE_PATHS = [path for package in SOURCES for path in (ROOT / package).rglob("*")]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES, re.DOTALL | re.MULTILINE)


@pytest.fixture
def verifier(roomy_verifier):
    return roomy_verifier


@pytest.mark.parametrize("number", range(len(blocks("python"))))
def test_a_python_example_prints_the_reply(number, url, verifier, start_gateway, capsys):
    code = re.sub(r"ws://\w+:8765", url, blocks("python")[number])
    calls = [calling(("weather", {"city": "Bergen"}))] if ".act(" in code else []
    reply = '{"name": "The reply.", "country": ""}' if ".parse(" in code else "The reply."
    script(verifier, *calls, reply)
    exec(code.replace(":8766", f":{start_gateway(url)}"), {})
    assert "The reply." in capsys.readouterr().out


@pytest.mark.parametrize("side", ["device", "verifier"])
def test_the_example_source_drafts_on_either_side(side, verifier):
    (code,), names = blocks("py"), {}
    exec(code, names)
    source = names["Bigrams"]()
    repetitive = {"temperature": 0.05, "max_tokens": 200, "presence_penalty": -2}
    if side == "device":
        transcript = converse(verifier, Drafter([source]), **repetitive)
    else:
        transcript = converse(verifier, sources=[source], **repetitive)
    assert transcript.tokens == plain_reply(verifier.engine, **repetitive)
    assert 10 < transcript.num_accepted < transcript.num_drafted


def test_the_commands_have_the_flags_that_are_shown():
    lines = re.findall(
        r"^    (?:\.venv/bin/)?edgespec (.*)", PAGES.replace("\\\n", ""), re.MULTILINE
    )
    assert len(lines) > 5
    for line in lines:
        build_parser()[0].parse_args(shlex.split(line.replace(" FLAGS", ""), comments=True))


def test_every_command_accepts_the_configurations(tmp_path):
    texts = [*blocks("toml"), *(path.read_text() for path in ROOT.glob("configs/*.toml"))]
    assert texts
    for text in texts:
        (tmp_path / "config.toml").write_text(text)
        for command in CONFIGURED_COMMANDS:
            parser, parsers = build_parser()
            flags = ["--config", str(tmp_path / "config.toml")]
            configure(parser.parse_args([command, *flags]), flags, parsers)


def test_links_lead_to_pages_and_headings_that_exist():
    for page in FILES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
                assert anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_the_source_files_that_are_named_exist():
    paths = [path.as_posix() for path in [*SOURCE_PATHS, *(ROOT / "tests").rglob("*")]]
    names = set(re.findall(r"`([\w/]+\.(?:py|h))`", PAGES))
    assert len(names) > 50
    assert {name for name in names if not any(path.endswith(f"/{name}") for path in paths)} == set()


def test_every_class_says_what_it_is_for():
    classes = [
        (path.name, node)
        for path in SOURCE_PATHS
        if path.suffix == ".py"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    ]
    assert classes
    assert [(name, node.name) for name, node in classes if not ast.get_docstring(node)] == []
