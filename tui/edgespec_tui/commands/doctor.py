"""`edgespec doctor`: is all in order, what speed-up is to be expected, and what limits it."""

import asyncio
import shutil
import textwrap
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from platform import python_version

from edgespec import Stats, __version__
from edgespec._draft.controller import DraftController
from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._network.dial import Address
from edgespec._network.request import Request
from edgespec._network.session import Session
from edgespec._runtime.pairing import describe_pair, greet
from edgespec_engines.backends.cpu.kernel import load_kernel
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.machine.disk_cache import cache_folder, describe_spare, writable_path
from edgespec_engines.machine.gpu import explain_idle_card
from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_engines.models.catalog import RETRIEVAL, EngineName
from edgespec_engines.models.engine_choice import is_apple_silicon
from edgespec_engines.models.files import Progress
from edgespec_lab.link.shape import LinkShape
from edgespec_lab.prompts import BUILT_IN, counter, draw, read_prompts
from edgespec_lab.sim.diagnosis import Diagnosis, diagnose, measure_link
from edgespec_lab.sim.recording import to_traces
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, Welcome
from edgespec_tui.commands.pair_setup import open_draft_model, open_verifier
from edgespec_tui.output.progress import show_progress
from edgespec_tui.output.terminal import write_reply

_NUM_PROMPTS = 5  # one of each kind
_MAX_TOKENS = 24
_OPTIONS = Options(seed=0, temperature=0, max_tokens=_MAX_TOKENS)
_CHARS_PER_TOKEN = 3  # or more, in those prompts
_WORTH_DRAFTING = 1.05


def main(args: Namespace) -> None:
    _check_install()
    with (
        show_progress("Checking") as progress,
        open_verifier(args, progress, may_draft=True) as address,
    ):
        _check_verifier(address, is_embedded=not args.server)
        if address.has_draft_model:
            asyncio.run(_try_out_inside(address, progress))
            return
        if args.draft in ("none", RETRIEVAL):
            write_reply("\nWith no draft model, there is no speed-up to predict.\n")
            return
        with open_draft_model(args, address, progress) as model:
            _check_draft_model(model, is_alone=bool(args.server))
            target, requests, link, kept_share = asyncio.run(_try_out(address, model, progress))
            traces = to_traces(target, model, requests, progress)
        progress("Simulating", 0, 1)
        is_full = requests[-1].reply.stats.reason == "full verifier"
        diagnosis = diagnose(traces, link, is_full=is_full, kept_share=kept_share)
    _conclude(diagnosis)


def _check_install() -> None:
    _report("Install", f"edgespec {__version__}, Python {python_version()}, {num_cores()} cores")
    libraries: dict[EngineName, str] = {"llama": "llama-cpp-python", "torch": "torch", "mlx": "mlx"}
    found = [f"{one} {version(name)}" for one, name in libraries.items() if is_installed(one)]
    _report("Engines", ", ".join(["cpu", *found]))
    for engine in ("llama", "torch"):
        if not is_installed(engine):
            _note("Engines", f"{engine} is not installed. {how_to_install(engine)}")
    if (folder := writable_path("kernels/file").parents[1]) != cache_folder():
        _note("Cache", describe_spare())
    _report("Cache", f"{folder}, {shutil.disk_usage(folder).free / 1e9:.0f} GB free")
    if not is_apple_silicon():  # where MLX does its job
        try:
            load_kernel()
            _report("CPU kernel", "built for this CPU")
        except ModelError as error:
            _note("CPU kernel", str(error))


def _check_verifier(address: Address, *, is_embedded: bool) -> None:
    target = asyncio.run(greet(address))
    placement = target.placement or "too old a release to say on what"
    step_ms = 1000 * target.pass_seconds[0]
    _report("Verifier", f"{target.model} ({placement}), {step_ms:.0f} ms a plain step")
    if is_embedded and target.placement and (note := explain_idle_card(target.placement)):
        _note("GPU", note)


def _check_draft_model(model: DraftModel, *, is_alone: bool) -> None:
    """`is_alone` says that no verifier on this machine has the first claim on a GPU."""
    engine, step_ms = model.engine, 1000 * model.cost.seconds(1)
    _report("Draft model", f"{engine.name} ({engine.placement}), {step_ms:.0f} ms a step")
    if is_alone and (note := explain_idle_card(engine.placement, "--draft-engine")):
        _note("GPU", note)


async def _try_out(
    address: Address, model: DraftModel, progress: Progress
) -> tuple[Welcome, list[Request], LinkShape, float]:
    """The last is the share of a speed-up that is left, if both ends share this machine."""
    with ThreadPoolExecutor(1) as thread:
        controller = DraftController(lambda: Drafter(make_sources(model)), thread)
        async with await Session.open(address, controller) as session:
            target = session.target
            _report("Pair", describe_pair(model, target) or "the vocabularies match")
            requests = await _ask_some(session, counter(model.engine.tokenizer), progress)
            link = await measure_link(session)
    uplink = f"about {link.up:.0f} kbit/s" if link.up else "ample"
    _report("Link", f"RTT {link.rtt:.0f} ms, jitter {link.jitter:.0f} ms, uplink {uplink}")
    _report("Replies", _describe([request.reply.stats for request in requests]))
    shared = session.shared_machine
    return target, requests, link, shared.kept_share if shared else 1


async def _try_out_inside(address: Address, progress: Progress) -> None:
    """With no link and no drafter on the device, there is nothing to simulate."""
    _report("Draft model", "inside the verifier on all cores, which is the faster way here")
    async with await Session.open(address, None) as session:
        requests = await _ask_some(session, lambda text: len(text) // _CHARS_PER_TOKEN, progress)
    stats = [request.reply.stats for request in requests]
    _report("Replies", _describe(stats))
    speedup = sum(one.plain_s for one in stats) / (sum(one.verify_s for one in stats) or 1)
    write_reply(f"\nExpect about {speedup:.1f}x the speed of plain streaming.\n")


async def _ask_some(
    session: Session, count: Callable[[str], int], progress: Progress
) -> list[Request]:
    everything, room = read_prompts(BUILT_IN), session.target.context_length - _MAX_TOKENS
    fitting = [prompt for prompt in everything if count(prompt.text) <= room]
    prompts, requests = draw(fitting or everything, _NUM_PROMPTS, count), list[Request]()
    for prompt in prompts:
        progress("Trying some replies", len(requests), len(prompts))
        requests.append(await session.chat([ChatMessage("user", prompt.text)], _OPTIONS))
        if problem := requests[-1].reply.stats.draft_problem:
            raise ModelError(problem)
    return requests


def _describe(stats: list[Stats]) -> str:
    num_tokens = sum(one.reply_tokens - 1 for one in stats)
    speed = num_tokens / (sum(one.decode_s for one in stats) or 1)
    accepted = sum(one.accepted_tokens for one in stats)
    rest = f"; the drafter came to rest ({stats[-1].reason})" if stats[-1].reason else ""
    plain = num_tokens / (sum(one.plain_s for one in stats) or 1)
    return (
        f"{speed:.1f} tokens/s where plain streaming would give about {plain:.1f}, "
        f"{accepted} of {num_tokens} tokens from drafts{rest}"
    )


def _conclude(diagnosis: Diagnosis) -> None:
    low, high = min(diagnosis.speedups_by_reply), max(diagnosis.speedups_by_reply)
    verdict = f"Expect about {diagnosis.speedup:.1f}x the speed of plain streaming"
    if diagnosis.speedup < _WORTH_DRAFTING:
        verdict += ", so the draft model will not pay"
    spread = f" Single replies ranged from {low:.1f}x to {high:.1f}x." if high - low >= 0.1 else ""
    lifted = diagnosis.speedup_without_limit
    paragraphs = (
        f"{verdict}.{spread} This is simulated from the figures above and those few replies, in "
        f"which the draft model guessed {diagnosis.hit_rate:.0%} of the tokens. Code gains more "
        "than prose, and edits more still, by retrieval. The verifier's own guesses come on top, "
        "unless it runs with --local-draft none.",
        f"The main limit is {diagnosis.limit}."
        + (f" Without it, expect up to {lifted:.1f}x." if lifted else ""),
    )
    for paragraph in paragraphs:
        write_reply(f"\n{textwrap.fill(paragraph, 80)}\n")


def _report(subject: str, finding: str) -> None:
    write_reply(f"ok  {subject:12} {finding}\n")


def _note(subject: str, finding: str) -> None:
    """For what is amiss, but stops nothing."""
    write_reply(f"!   {subject:12} {finding}\n")
