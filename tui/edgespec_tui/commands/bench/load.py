"""`edgespec bench --clients`: what one verifier gives many clients."""

from argparse import Namespace

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from edgespec._draft.drafter import Drafter
from edgespec_engines.kv.pages import PAGE_SLOTS
from edgespec_engines.models.files import Model
from edgespec_lab.bench.load.calibration import calibration_errors
from edgespec_lab.bench.load.recording import record
from edgespec_lab.bench.load.records import Results, plan
from edgespec_lab.bench.load.replay_verifier import FixedLengthVerifier, ReplayVerifier
from edgespec_lab.bench.load.run import run
from edgespec_lab.bench.load.summary import Comparison, Row, summarize
from edgespec_lab.bench.records import BenchSettings, open_results, save
from edgespec_server.verify.settings import VerifierSettings
from edgespec_server.verify.verifier import MAX_NODES
from edgespec_tui.output.plotting import can_plot, save_plot_beside
from edgespec_tui.output.progress import show_progress
from edgespec_tui.output.terminal import say


def main(
    args: Namespace, settings: BenchSettings, model: Model, drafter: Drafter, prompt_tokens: int
) -> None:
    results = open_results(args.output, settings, Results)
    _complete(results, args, model, drafter, prompt_tokens)
    rows, comparisons = summarize(results)
    errors = calibration_errors(results)
    if args.json:
        summary = {"rows": rows, "comparisons": comparisons, "calibration_errors": errors}
        print(msgspec.json.format(msgspec.json.encode(summary)).decode())
    else:
        _print_report(rows, comparisons, errors)
    if can_plot():
        from edgespec_lab.bench.load.plot import plot

        save_plot_beside(plot(rows, settings.target), args.output)


def _complete(
    results: Results, args: Namespace, model: Model, drafter: Drafter, prompt_tokens: int
) -> None:
    settings, done = results.settings, {one.trial for one in results.runs}
    planned = plan(dict.fromkeys(args.clients), args.rounds, args.modes, MAX_NODES)
    trials = [trial for trial in planned if trial not in done]
    if done:
        say(f"{args.output} has {len(done)} runs, and {len(trials)} remain.")
    if not trials:
        return
    wanted = [(n, value) for value in settings.temperatures for n in range(len(settings.prompts))]
    # All prompts stay cached beside the running replies, so that no run has to prefill.
    length = prompt_tokens + 2 * settings.max_tokens + 16 + PAGE_SLOTS
    room = VerifierSettings(cache_tokens=(max(args.clients) + len(wanted)) * length)
    with show_progress("Loading the verifier") as progress:
        verifier = FixedLengthVerifier.load(model, settings.threads, room)
        target = ReplayVerifier(settings, verifier)
        if missing := wanted[len(results.recordings) :]:
            progress("Recording replies and drafts", len(results.recordings), len(wanted))
            for recording in record(target, drafter, missing):
                results.recordings.append(recording)
                save(args.output, results)
                progress("Recording replies and drafts", len(results.recordings), len(wanted))
        target.warm_up()
        for number, trial in enumerate(trials):
            label = f"Run {number + 1} of {len(trials)}: {trial.label}, {trial.num_clients} clients"
            progress(label, number, len(trials))
            results.runs.append(run(target, trial, results.recordings[: len(settings.prompts)]))
            save(args.output, results)


def _print_report(rows: list[Row], comparisons: list[Comparison], errors: dict[str, float]) -> None:
    names = ("tokens/s", "to AR", "mean user", "slowest", "p50/95/99 ms", "wasted")
    table = Table(
        "clients",
        "mode",
        *(Column(name, justify="right") for name in names),
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )
    for row in rows:
        table.add_row(
            str(row.num_clients),
            row.mode,
            f"{row.tokens_per_s:.1f}",
            f"{row.ratio:.2f}x",
            f"{row.mean_user_tokens_per_s:.2f}",
            f"{row.slowest_user_tokens_per_s:.2f}",
            "/".join(f"{value:.0f}" for value in row.token_latency_ms.values()),
            f"{row.wasted_share:.0%}",
        )
    Console(markup=False).print(table)
    for one in comparisons:
        low, high = one.ratio_range
        print(
            f"{one.num_clients:3} clients: {one.mode} is {one.ratio:.2f}x {one.baseline} "
            f"(rounds: {low:.2f}-{high:.2f})"
        )
    print("\nCalibration error of survival:")
    for name, error in errors.items():
        print(f"  {name}: {error:.1%}")
    print("\nPasses are real. The drafts are replayed, and replies held to their recordings.")
    print("With many clients, a run covers only the opening of each reply.")
