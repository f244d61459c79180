"""What a benchmark runs and records, and the file that lets it resume."""

from pathlib import Path
from typing import TypeVar

import msgspec

from edgespec import Stats
from edgespec_lab.bench.modes import Mode
from edgespec_lab.prompts import Prompt
from edgespec_protocols.errors import RequestError

FORMAT_VERSION = 1


class BenchSettings(msgspec.Struct, frozen=True):
    """Runs are comparable only if all of this is the same."""

    target: str
    draft: str
    threads: int
    draft_threads: int
    max_tokens: int
    links: tuple[str, ...]
    temperatures: tuple[float, ...]
    prompts: tuple[Prompt, ...]
    local_draft: str = "none"
    """Whether the verifier makes free guesses, as "auto" or "none". `target` names any more."""


class Trial(msgspec.Struct, frozen=True):
    """What to run: one prompt in one mode, over one link."""

    prompt: int
    """An index into the settings' prompts, and also the seed."""
    mode: Mode
    link: str
    temperature: float
    peer: str = ""

    @property
    def name(self) -> str:
        return self.peer or self.mode


class Run(msgspec.Struct, frozen=True):
    """What came of a trial."""

    trial: Trial
    token_ids: list[int]
    stats: Stats
    chain_length: int | None = None
    rest_s: float = 0.0
    """The time from the drafter's first rest on, its probes included, unless it came back."""
    rest_cpu_s: float = 0.0
    """What the device's process used of that, with the link emulator."""
    text: str = ""


class Record(msgspec.Struct, tag_field="kind"):
    """What the files of both benchmarks begin with."""

    format_version: int
    settings: BenchSettings


class Results(Record, tag="single"):
    """The file of a benchmark with one client."""

    runs: list[Run] = msgspec.field(default_factory=list)


Kind = TypeVar("Kind", bound=Record)


def open_results(path: Path, settings: BenchSettings, kind: type[Kind]) -> Kind:
    """Return the results to go on from. A file of anything else is left untouched."""
    remedy = "Choose another --output, or delete it."
    try:
        results = msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        results = kind(FORMAT_VERSION, settings)
        save(path, results)  # fail now rather than after the first run
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot resume from {path}: {error}. {remedy}") from None
    if results.format_version != FORMAT_VERSION:
        raise RequestError(f"{path} is from a later release of edgespec. {remedy}")
    for name in BenchSettings.__struct_fields__:
        if getattr(results.settings, name) != getattr(settings, name):
            raise RequestError(f"{path} holds a benchmark that differs in {name}. {remedy}")
    return results


def save(path: Path, results: msgspec.Struct, flag: str = "--output") -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_bytes(msgspec.json.encode(results))
        partial.replace(path)
    except OSError as error:
        raise RequestError(
            f"Cannot write {path}: {error.strerror}. Choose another {flag}."
        ) from None
