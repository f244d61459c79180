"""`edgespec simulate`: the speed-up on hardware and links that are not at hand."""

import asyncio
import dataclasses
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edgespec._network.dial import Address
from edgespec._network.request import Request
from edgespec._network.session import Session
from edgespec._runtime.pairing import greet
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.loading import prepare
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_engines.models.catalog import AUTO, DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_engines.models.files import Progress
from edgespec_lab import prompts as prompt_files
from edgespec_lab.bench.records import save
from edgespec_lab.link.shape import LinkShape, label, parse_shape
from edgespec_lab.prompts import Prompt
from edgespec_lab.sim.hardware import (
    assumed_drafter,
    assumed_experts,
    assumed_local_drafter,
    assumed_verifier,
)
from edgespec_lab.sim.memos import Memos, open_memo
from edgespec_lab.sim.recording import fetch_replies, to_traces
from edgespec_lab.sim.speed import server_side, speedups
from edgespec_lab.sim.traces import BUILT_IN, Traces, read_traces
from edgespec_lab.sim.traces import Table as CostTable
from edgespec_lab.sim.world import Models, Setup
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import Welcome
from edgespec_tui.commands.pair_setup import check_named, open_draft_model, open_verifier
from edgespec_tui.output.plotting import save_plot
from edgespec_tui.output.progress import show_progress
from edgespec_tui.output.terminal import say

_DEFAULT_STEPS_MS = (40, 20)

_Panels = dict[str, list[dict[str, Any]]]
"""For each verifier, the figures of each link."""


class _Hardware(NamedTuple):
    """The cost curves of one simulated verifier, and of the draft model on either side."""

    verifier: CostTable
    device: CostTable
    local_drafter: CostTable


def main(args: Namespace) -> None:
    if args.record:
        return _record(args)
    if args.plot and not is_installed("plot"):
        raise RequestError(f"A plot needs matplotlib. {how_to_install('plot')}")
    if args.plot and args.plot.suffix not in (".svg", ".png"):
        raise RequestError(f"{args.plot} must end in .svg or .png.")
    shapes = [parse_shape(link) for link in args.link]
    with show_progress("Simulating") as progress, _open_models(args, progress) as models:
        panels = _sweep(models, _hardware(args, models), shapes, progress)
    if args.json:
        rows = [
            {"verifier": verifier, "link": link, **result}
            for verifier, results in panels.items()
            for link, result in zip(args.link, results, strict=True)
        ]
        print(json.dumps(rows, indent=2))
    else:
        _print_table(args.link, panels)
        say(_describe(models))
    if args.plot:
        from edgespec_lab.sim.plot import plot

        save_plot(plot(args.link, panels), args.plot, "--plot")
    return None


@contextmanager
def _open_models(args: Namespace, progress: Progress) -> Iterator[Models]:
    if not args.logits:
        yield read_traces(args.traces or BUILT_IN)
        return
    if args.server:
        raise RequestError("--logits runs both models on this machine. Leave --server out.")
    Options(seed=0, temperature=args.temperature)
    prompts = prompt_files.read_prompts(args.prompts or prompt_files.BUILT_IN)
    name = DEFAULT_DRAFT if args.draft == AUTO else check_named(args.draft, args.command)
    target = prepare(args.model or DEFAULT_TARGET, args.dtype, progress, engine=args.engine)
    draft = prepare(name, None, progress, engine=args.draft_engine, is_draft=True)
    with ExitStack() as stack:
        opened = [
            stack.enter_context(
                open_memo(one, args.num_prompts, args.logits, args.threads or num_cores())
            )
            for one in (target, draft)
        ]
        count = prompt_files.counter(opened[0].engine.tokenizer)
        texts = [one.text for one in prompt_files.draw(prompts, args.num_prompts, count)]
        yield Memos(opened[0], opened[1], texts, args.max_tokens, args.temperature)


def _hardware(args: Namespace, models: Models) -> dict[str, _Hardware]:
    hardware, drafters = (
        {},
        (assumed_drafter(args.draft_step), assumed_local_drafter(args.draft_step)),
    )
    if not args.step and isinstance(models, Traces):
        name = f"{1000 * models.verify_seconds[0]:.0f} ms, recorded"
        hardware[name] = _Hardware(
            models.verify_seconds, models.draft_seconds, models.draft_seconds
        )
    for step_ms in args.step or _DEFAULT_STEPS_MS:
        hardware[f"{step_ms} ms, assumed"] = _Hardware(assumed_verifier(step_ms), *drafters)
    if not args.step:
        step_ms = _DEFAULT_STEPS_MS[-1]
        hardware[f"{step_ms} ms with experts"] = _Hardware(assumed_experts(step_ms), *drafters)
    return hardware


def _sweep(
    models: Models, hardware: dict[str, _Hardware], shapes: list[LinkShape], progress: Progress
) -> _Panels:
    panels: _Panels = {name: [] for name in hardware}
    for name, (verifier, device, local_drafter) in hardware.items():
        progress(f"A verifier of {name}", 0, len(shapes) + 1)
        rival = {"server_side": server_side(models, verifier, local_drafter)}
        for done, shape in enumerate(shapes, 1):
            progress(f"A verifier of {name}", done, len(shapes) + 1)
            panels[name].append(
                dataclasses.asdict(speedups(models, Setup(verifier, device, shape))) | rival
            )
    return panels


def _print_table(links: list[str], panels: _Panels) -> None:
    names = ("edgespec", "stop_and_wait", "server_side")
    table = Table(
        "verifier step",
        Column("link", overflow="fold"),
        *(Column(name.replace("_", "-"), justify="right") for name in names),
        "rests",
        title="Simulated speed over plain streaming",
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )
    for verifier, results in panels.items():
        for link, one in zip(links, results, strict=True):
            ratios = (f"{one[name]:.2f}x" for name in names)
            table.add_row(verifier, label(link), *ratios, one["rest_reason"])
            verifier = ""
    Console(markup=False).print(table)


def _describe(models: Models) -> str:
    if isinstance(models, Memos):
        return (
            f"From {len(models.prompts)} replies of {models.target.engine.name} at temperature "
            f"{models.temperature:g}, drafted by {models.draft.engine.name} and the verifier."
        )
    return (
        f"From {len(models.replies)} replies of {models.target} at temperature "
        f"{models.temperature:g}, drafted by {models.draft}. Traces hold no text, so the "
        "verifier's free guesses are left out, which matter most on a fast one. "
        "--logits FOLDER adds them."
    )


def _record(args: Namespace) -> None:
    if args.record.exists() or not args.record.parent.is_dir():
        raise RequestError(
            f"{args.record} must be a new file in a folder that exists. Choose another."
        )
    Options(seed=0, temperature=args.temperature)
    prompts = prompt_files.read_prompts(args.prompts or prompt_files.BUILT_IN)
    with (
        show_progress("Recording") as progress,
        open_verifier(args, progress) as address,
        open_draft_model(args, address, progress) as model,
    ):
        count = prompt_files.counter(model.engine.tokenizer)
        prompts = prompt_files.draw(prompts, args.num_prompts, count)
        target, requests = asyncio.run(_fetch(args, address, model, prompts, progress))
        save(args.record, to_traces(target, model, requests, progress), "--record")
    say(f"Recorded. Replay the traces with: edgespec simulate --traces {args.record}")


async def _fetch(
    args: Namespace, address: Address, model: DraftModel, prompts: list[Prompt], progress: Progress
) -> tuple[Welcome, list[Request]]:
    target = await greet(address, model)
    async with await Session.open(address, None) as session:
        return target, await fetch_replies(
            session, prompts, args.temperature, args.max_tokens, progress
        )
