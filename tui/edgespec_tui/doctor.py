"""`edgespec doctor`: is all in order, what speed-up is to be expected, and what limits it."""

import asyncio
import platform
import shutil
import sys
import tempfile
import textwrap
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from edgespec import Stats
from edgespec._dial import Address
from edgespec._drafter import Drafter
from edgespec._drafting import Drafting
from edgespec._model import DraftModel
from edgespec._pairing import describe_pair
from edgespec._request import Request
from edgespec._session import Session
from edgespec_engines.choice import why_not
from edgespec_engines.cores import num_cores
from edgespec_engines.files import Progress, cache_folder
from edgespec_lab.diagnosis import Diagnosis, diagnose, measure_link
from edgespec_lab.prompts import BUILT_IN, counter, draw, read_prompts
from edgespec_lab.shape import Shape
from edgespec_lab.sim.recording import to_traces
from edgespec_protocols.errors import ModelError
from edgespec_protocols.messages import ChatMessage, Welcome
from edgespec_protocols.options import Options
from edgespec_protocols.retrieval import Retrieval
from edgespec_tui.pair import open_pair
from edgespec_tui.progress import show_progress
from edgespec_tui.terminal import write_reply

_NUM_PROMPTS = 5  # one of each kind
_MAX_TOKENS = 24
_OPTIONS = Options(seed=0, temperature=0, max_tokens=_MAX_TOKENS)
_WORTH_DRAFTING = 1.05


def main(args: Namespace) -> None:
    _check_install()
    with show_progress("Checking") as progress:
        with open_pair(args, progress) as (address, model):
            step_ms = 1000 * model.cost.seconds(1)
            _report("Draft model", f"{model.engine.name}, {step_ms:.0f} ms a step")
            target, requests, link = asyncio.run(_try_out(address, model, progress))
            traces = to_traces(target, model, requests, progress)
        progress("Simulating", 0, 1)
        diagnosis = diagnose(
            traces, link, is_full=requests[-1].reply.stats.reason == "full verifier"
        )
    _conclude(diagnosis)


def _check_install() -> None:
    _report(
        "Install",
        f"edgespec {version('edgespec')}, Python {platform.python_version()}, {num_cores()} cores",
    )
    try:
        from edgespec_engines.llama.native import has_gpu
    except (ImportError, OSError, RuntimeError) as error:
        raise ModelError(
            f"llama.cpp does not load: {error}. Install llama-cpp-python again."
        ) from None
    try:
        torch = f"torch {version('torch')}"
    except PackageNotFoundError:
        torch = "no torch"
    mlx = f"; MLX {version('mlx')}" if find_spec("mlx") and find_spec("mlx_lm") else ""
    _report("Engines", f"llama.cpp on the {'GPU' if has_gpu() else 'CPU'}; {torch}{mlx}")
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ModelError(
            f"Cannot write to {folder}: {error.strerror}. Set EDGESPEC_CACHE_DIR to another folder."
        ) from None
    _report("Cache", f"{folder}, {shutil.disk_usage(folder).free / 1e9:.0f} GB free")
    if sys.platform != "darwin":  # where MLX does its job
        _report("CPU kernel", why_not("cpu", None, is_gguf=False) or "built for this CPU")


async def _try_out(
    address: Address, model: DraftModel, progress: Progress
) -> tuple[Welcome, list[Request], Shape]:
    with ThreadPoolExecutor(1) as thread:
        session = await Session.open(address, Drafting(Drafter(model, Retrieval()), thread))
        try:
            target, requests = session.target, list[Request]()
            step_ms = 1000 * target.step_seconds[0]
            _report("Verifier", f"{target.model}, {step_ms:.0f} ms a plain step")
            _report("Pair", describe_pair(model, target) or "the vocabularies match")
            count, room = counter(model.engine.tokenizer), target.context_length - _MAX_TOKENS
            everything = read_prompts(BUILT_IN)
            fitting = [prompt for prompt in everything if count(prompt.text) <= room]
            prompts = draw(fitting or everything, _NUM_PROMPTS, count)
            for prompt in prompts:
                progress("Trying some replies", len(requests), len(prompts))
                requests.append(await session.chat([ChatMessage("user", prompt.text)], _OPTIONS))
                if problem := requests[-1].reply.stats.draft_problem:
                    raise ModelError(problem)
            link = await measure_link(session)
        finally:
            await session.close()
    uplink = f"about {link.up:.0f} kbit/s" if link.up else "ample"
    _report("Link", f"RTT {link.rtt:.0f} ms, jitter {link.jitter:.0f} ms, uplink {uplink}")
    _report("Replies", _describe([request.reply.stats for request in requests]))
    return target, requests, link


def _describe(stats: list[Stats]) -> str:
    num_tokens = sum(one.reply_tokens - 1 for one in stats)
    speed = num_tokens / (sum(one.decode_s for one in stats) or 1)
    accepted = sum(one.accepted_tokens for one in stats)
    rest = f"; the drafter came to rest ({stats[-1].reason})" if stats[-1].reason else ""
    return f"{speed:.1f} tokens/s, {accepted} of {num_tokens} tokens from drafts{rest}"


def _conclude(diagnosis: Diagnosis) -> None:
    if diagnosis.speedup < _WORTH_DRAFTING:
        verdict = "Expect the speed of plain streaming: the drafter will rest."
    else:
        verdict = f"Expect about {diagnosis.speedup:.1f}x the speed of plain streaming."
    lifted = diagnosis.speedup_without_limit
    paragraphs = (
        f"{verdict} This is simulated from the figures above and those few replies, in which the "
        f"draft model guessed {diagnosis.hit_rate:.0%} of the tokens. Code gains more than prose, "
        "and edits more still, by retrieval.",
        f"The main limit is {diagnosis.limit}."
        + (f" Without it, expect up to {lifted:.1f}x." if lifted else ""),
    )
    for paragraph in paragraphs:
        write_reply(f"\n{textwrap.fill(paragraph, 80)}\n")


def _report(subject: str, finding: str) -> None:
    write_reply(f"ok  {subject:12} {finding}\n")
