"""`edgespec simulate`: the speed-up on hardware and links that are not at hand."""

import asyncio
import dataclasses
import json
from argparse import Namespace

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edgespec._network.dial import Address
from edgespec._network.request import Request
from edgespec._network.session import Session
from edgespec._runtime.pairing import greet
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_engines.models.files import Progress
from edgespec_lab import prompts as prompt_files
from edgespec_lab.bench.records import save
from edgespec_lab.link.shape import label, parse_shape
from edgespec_lab.prompts import Prompt
from edgespec_lab.sim.recording import fetch_replies, to_traces
from edgespec_lab.sim.speed import Speedups, assumed_drafter, assumed_verifier, speedups
from edgespec_lab.sim.traces import BUILT_IN, Traces, read_traces
from edgespec_lab.sim.world import Setup
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import Welcome
from edgespec_tui.commands.pair_setup import open_draft_model, open_verifier
from edgespec_tui.output.plotting import save_plot
from edgespec_tui.output.progress import show_progress
from edgespec_tui.output.terminal import say

_DEFAULT_STEPS_MS = (40, 20)


def main(args: Namespace) -> None:
    if args.record:
        return _record(args)
    if args.plot and not is_installed("plot"):
        raise RequestError(f"A plot needs matplotlib. {how_to_install('plot')}")
    if args.plot and args.plot.suffix not in (".svg", ".png"):
        raise RequestError(f"{args.plot} must end in .svg or .png.")
    traces = read_traces(args.traces or BUILT_IN)
    panels = _sweep(args, traces)
    if args.json:
        rows = [
            {"verifier": verifier, "link": link, **dataclasses.asdict(result)}
            for verifier, results in panels.items()
            for link, result in zip(args.link, results, strict=True)
        ]
        print(json.dumps(rows, indent=2))
    else:
        _print_table(args.link, panels, traces)
    if args.plot:
        from edgespec_lab.sim.plot import plot

        save_plot(plot(args.link, panels), args.plot, "--plot")
    return None


def _sweep(args: Namespace, traces: Traces) -> dict[str, list[Speedups]]:
    shapes, hardware = [parse_shape(link) for link in args.link], {}
    if not args.step:
        name = f"{1000 * traces.verify_seconds[0]:.0f} ms, recorded"
        hardware[name] = (traces.verify_seconds, traces.draft_seconds)
    for step_ms in args.step or _DEFAULT_STEPS_MS:
        hardware[f"{step_ms} ms, assumed"] = (
            assumed_verifier(step_ms),
            assumed_drafter(args.draft_step),
        )
    panels: dict[str, list[Speedups]] = {name: [] for name in hardware}
    with show_progress("Simulating") as progress:
        for name, tables in hardware.items():
            for shape in shapes:
                progress(f"A verifier of {name}", len(panels[name]), len(shapes))
                panels[name].append(speedups(traces, Setup(*tables, shape)))
    return panels


def _print_table(links: list[str], panels: dict[str, list[Speedups]], traces: Traces) -> None:
    names = ("edgespec", "stop-and-wait", "server-side")
    table = Table(
        "verifier step",
        Column("link", overflow="fold"),
        *(Column(name, justify="right") for name in names),
        "rests",
        title="Simulated speed over plain streaming",
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )
    for verifier, results in panels.items():
        for link, one in zip(links, results, strict=True):
            ratios = (f"{x:.2f}x" for x in (one.edgespec, one.stop_and_wait, one.server_side))
            table.add_row(verifier, label(link), *ratios, one.rest_reason)
            verifier = ""
    Console(markup=False).print(table)
    say(
        f"From {len(traces.replies)} replies of {traces.target} at temperature "
        f"{traces.temperature:g}, drafted by {traces.draft}."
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
