"""`edgespec bench` for one client: the speed-up over plain streaming, over an emulated link."""

import dataclasses
import json
from argparse import Namespace
from contextlib import closing

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.models.files import Model
from edgespec_lab.bench.plan import plan
from edgespec_lab.bench.records import BenchSettings, Results, open_results, save
from edgespec_lab.bench.runner import Bench, Rivals
from edgespec_lab.bench.summary import Row, summarize
from edgespec_lab.link.shape import label
from edgespec_tui.output.plotting import can_plot, save_plot_beside
from edgespec_tui.output.progress import show_progress
from edgespec_tui.output.terminal import say


def main(
    args: Namespace, settings: BenchSettings, target: Model, draft: DraftModel, rivals: Rivals
) -> None:
    results = open_results(args.output, settings, Results)
    trials = plan(settings, args.modes, list(rivals.peers))
    done = {run.trial for run in results.runs}
    remaining = [trial for trial in trials if trial not in done]
    if done:
        say(f"{args.output} has {len(done)} runs, and {len(remaining)} remain.")
    if remaining:
        with (
            show_progress("Benchmark") as progress,
            closing(Bench(results, target, draft, rivals)) as bench,
        ):
            for number, trial in enumerate(remaining, len(trials) - len(remaining)):
                name = f"{trial.name}, {label(trial.link)}, temperature {trial.temperature:g}"
                progress(f"Run {number + 1} of {len(trials)}: {name}", number, len(trials))
                results.runs.append(bench.run(trial))
                save(args.output, results)

    rows = summarize(results)
    if len({row.link for row in rows}) > 1 and can_plot():
        from edgespec_lab.bench.plot import plot

        save_plot_beside(plot(rows, f"{settings.target}, with {settings.draft}"), args.output)
    if args.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    else:
        _print_tables(rows)


def _print_tables(rows: list[Row]) -> None:
    """One table per condition, with modes across, so that it fits 80 columns."""
    for link, temperature in dict.fromkeys((row.link, row.temperature) for row in rows):
        shown = [row for row in rows if (row.link, row.temperature) == (link, temperature)]
        title = f"Link {label(link)}, temperature {temperature:g}"
        headers = (Column(name, overflow="fold") for name in ("", *(row.mode for row in shown)))
        table = Table(*headers, title=title, box=box.SIMPLE_HEAD)
        columns = [_cells(row) for row in shown]
        for name in dict.fromkeys(name for column in columns for name in column if column[name]):
            table.add_row(name, *(column.get(name, "") for column in columns))
        Console(markup=False).print(table)


def _cells(row: Row) -> dict[str, str]:
    return {
        "tokens/s": f"{row.tokens_per_s:.2f}",
        "ratio to AR": f"{row.ratio:.2f}x",
        "  95% interval": "{:.2f}-{:.2f}".format(*row.ratio_interval),
        **{f"  {group}": f"{ratio:.2f}x" for group, ratio in row.ratio_by_group.items()},
        **{f"ratio to {name}": f"{one[0]:.2f}x" for name, one in row.ratio_to_rivals.items()},
        "first token": f"{row.ttft_s:.2f} s" if row.ttft_s else "",
        "tokens/pass": f"{row.tokens_per_pass:.2f}" if row.tokens_per_pass else "",
        "accepted by depth": " ".join(f"{share:.0%}" for share in row.acceptance_by_depth[:8]),
        "bytes up/pass": f"{row.bytes_up_per_pass:.0f}" if row.bytes_up_per_pass else "",
        "bytes down/pass": f"{row.bytes_down_per_pass:.0f}" if row.bytes_down_per_pass else "",
        "reconnects": str(row.reconnects or ""),
        "ended resting": ", ".join(f"{count}: {why}" for why, count in row.rest_reasons.items()),
        "CPU at rest": "" if row.rest_cpu_share is None else f"{row.rest_cpu_share:.1%}",
        "equal to AR": f"{row.num_equal_to_ar} of {row.num_prompts}",
    }
