"""`edgespec bench`: the speed-up over plain streaming, on this machine."""

import dataclasses
import json
from argparse import Namespace
from contextlib import closing

from rich import box
from rich.console import Console
from rich.table import Table

from edgespec._drafter import Drafter
from edgespec_engines.catalog import DEFAULT_DRAFT_DTYPE, DEFAULT_TARGET
from edgespec_engines.cores import default_draft_threads, spare_cores
from edgespec_engines.files import Model
from edgespec_engines.loading import prepare
from edgespec_lab.bench import Bench
from edgespec_lab.plan import plan
from edgespec_lab.prompts import BUILT_IN, draw, read_prompts
from edgespec_lab.records import Settings, open_results, save_results
from edgespec_lab.summary import Row, summarize
from edgespec_protocols.errors import RequestError
from edgespec_protocols.messages import ChatMessage
from edgespec_protocols.options import Options
from edgespec_tui.progress import show_progress
from edgespec_tui.terminal import say


def main(args: Namespace) -> None:
    if args.draft == "none":
        raise RequestError("The benchmark compares drafting with none, so it needs a draft model.")
    if "llama-cpp-python" in args.modes and args.engine == "torch":
        raise RequestError("The llama-cpp-python mode needs the llama engine's GGUF file.")
    for temperature in args.temperature:
        Options(seed=0, temperature=temperature)
    prompts = read_prompts(args.prompts or BUILT_IN)
    draft_threads = args.draft_threads or default_draft_threads()

    with show_progress("Benchmark") as progress:
        target = prepare(args.model or DEFAULT_TARGET, args.dtype, progress, engine=args.engine)
        draft = prepare(args.draft, None, progress, engine=args.draft_engine, default_dtype=DEFAULT_DRAFT_DTYPE)
        drafter = Drafter.load(draft, draft_threads)

        def num_tokens(text: str) -> int:
            return len(drafter.engine.tokenizer.encode_chat([ChatMessage("user", text)]))

        settings = Settings(
            target=_describe(target),
            draft=_describe(draft),
            threads=args.threads or spare_cores(draft_threads),
            draft_threads=draft_threads,
            max_tokens=args.max_tokens,
            rtts_ms=tuple(dict.fromkeys(args.rtt)),
            temperatures=tuple(dict.fromkeys(args.temperature)),
            prompts=tuple(draw(prompts, args.num_prompts, num_tokens)),
        )
        results = open_results(args.output, settings)
        trials = plan(settings, args.modes)
        done = {run.trial for run in results.runs}
        remaining = [trial for trial in trials if trial not in done]
        if done:
            say(f"{args.output} has {len(done)} runs, and {len(remaining)} remain.")
        if remaining:
            with closing(Bench(results, target, drafter)) as bench:
                for number, trial in enumerate(remaining, len(trials) - len(remaining)):
                    label = f"{trial.mode}, {trial.rtt_ms} ms, temperature {trial.temperature:g}"
                    progress(f"Run {number + 1} of {len(trials)}: {label}", number, len(trials))
                    results.runs.append(bench.run(trial))
                    save_results(args.output, results)

    rows = summarize(results)
    if args.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
    else:
        _print_tables(rows)


def _describe(model: Model) -> str:
    return f"{model.name} {model.dtype} on {model.engine}" if model.dtype else model.path.name


def _print_tables(rows: list[Row]) -> None:
    """One table per condition, with modes across, so that it fits 80 columns."""
    for rtt_ms, temperature in dict.fromkeys((row.rtt_ms, row.temperature) for row in rows):
        shown = [row for row in rows if (row.rtt_ms, row.temperature) == (rtt_ms, temperature)]
        title = f"RTT {rtt_ms} ms, temperature {temperature:g}"
        table = Table("", *(row.mode for row in shown), title=title, box=box.SIMPLE_HEAD)
        columns = [_cells(row) for row in shown]
        for name in columns[0]:
            table.add_row(name, *(column.get(name, "") for column in columns))
        Console(markup=False).print(table)


def _cells(row: Row) -> dict[str, str]:
    return {
        "tokens/s": f"{row.tokens_per_s:.2f}",
        "ratio to AR": f"{row.ratio:.2f}x",
        "  95% interval": "{:.2f}-{:.2f}".format(*row.ratio_interval),
        **{f"  {group}": f"{ratio:.2f}x" for group, ratio in row.ratio_by_group.items()},
        "first token": f"{row.ttft_s:.2f} s" if row.ttft_s else "",
        "tokens/pass": f"{row.tokens_per_pass:.2f}",
        "accepted by depth": " ".join(f"{share:.0%}" for share in row.acceptance_by_depth[:8]),
        "bytes up/pass": f"{row.bytes_up_per_pass:.0f}",
        "bytes down/pass": f"{row.bytes_down_per_pass:.0f}",
        "equal to AR": f"{row.num_equal_to_ar} of {row.num_prompts}",
    }
