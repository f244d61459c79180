"""`edgespec bench`: from its flags to the models and settings that both benchmarks need."""

from argparse import Namespace
from collections.abc import Callable

from edgespec import Reply
from edgespec._draft.drafter import Drafter
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.model_source import ModelSource
from edgespec_engines.loading import prepare, prepare_target
from edgespec_engines.machine.cores import default_draft_threads, spare_cores
from edgespec_engines.models.catalog import AUTO, DEFAULT_DRAFT, DEFAULT_TARGET, RETRIEVAL
from edgespec_engines.models.files import Model, Progress
from edgespec_lab.bench.modes import BENCH_MODES, LOAD_MODES
from edgespec_lab.bench.peers import Peer
from edgespec_lab.bench.records import BenchSettings
from edgespec_lab.bench.runner import Rivals
from edgespec_lab.link.shape import LinkShape, parse_shape
from edgespec_lab.prompts import BUILT_IN, counter, draw, read_prompts
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_tui.arguments.shared import choose_local_draft
from edgespec_tui.commands.bench import load, single
from edgespec_tui.output.progress import show_progress


def main(args: Namespace) -> None:
    _check(args)
    local_draft = "none" if args.clients else choose_local_draft(args)
    prompts = read_prompts(args.prompts or BUILT_IN)
    draft_threads = args.draft_threads or default_draft_threads()
    peers = _parse_peers(args.peer)
    if "transformers" in args.modes and any(prompt.json_schema for prompt in prompts):
        raise RequestError("The transformers mode follows no schema. Leave it out.")
    with show_progress("Loading the models") as progress:
        target = prepare_target(
            args.model or DEFAULT_TARGET, local_draft, args.dtype, progress, args.engine
        )
        name = DEFAULT_DRAFT if args.draft == AUTO else args.draft
        draft = prepare(name, None, progress, engine=args.draft_engine, is_draft=True)
        model = DraftModel.load(draft, draft_threads)

    num_tokens = counter(model.engine.tokenizer)
    settings = BenchSettings(
        target=_describe(target),
        draft=_describe(draft),
        threads=args.threads or spare_cores(draft_threads),
        draft_threads=draft_threads,
        max_tokens=args.max_tokens,
        links=tuple(dict.fromkeys(args.link)),
        temperatures=tuple(dict.fromkeys(args.temperature)),
        prompts=tuple(draw(prompts, args.num_prompts, num_tokens)),
        local_draft="none" if local_draft == "none" else AUTO,
    )
    if args.clients:
        longest = max(num_tokens(prompt.text) for prompt in settings.prompts)
        load.main(args, settings, target, Drafter([ModelSource(model)]), longest)
    else:
        assisted = None
        if "transformers" in args.modes:
            with show_progress("Loading the models for transformers") as progress:
                assisted = _load_assisted(args, name, settings.threads, progress)
        single.main(args, settings, target, model, Rivals(peers, assisted))


def _parse_peers(texts: list[str]) -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    for peer in map(Peer.parse, texts):
        if peer.name in (*BENCH_MODES, *peers):
            raise RequestError(f"The name {peer.name!r} is taken. Give the peer another.")
        peers[peer.name] = peer
    return peers


def _load_assisted(
    args: Namespace, draft: str, threads: int, progress: Progress
) -> Callable[[list[ChatMessage], Options], Reply]:
    names = args.model or DEFAULT_TARGET, draft
    target, assistant = (prepare(name, args.dtype, progress, engine="torch") for name in names)
    from edgespec_lab.bench.assisted import Assisted

    return Assisted(target, assistant, threads).ask


def _check(args: Namespace) -> None:
    known = LOAD_MODES if args.clients else BENCH_MODES
    args.modes = args.modes or known[: 3 if args.clients else 4]
    if unknown := [mode for mode in args.modes if mode not in known]:
        case = "with" if args.clients else "without"
        raise RequestError(
            f"There is no mode {unknown[0]!r} {case} --clients. Use {', '.join(known)}."
        )
    has_model = choose_local_draft(args) not in (AUTO, "none")
    if args.clients and has_model:
        raise RequestError(
            "Under load only the devices draft. Leave out --dspark and --local-draft."
        )
    if "dspark-only" in args.modes and not has_model:
        raise RequestError("The dspark-only mode needs --dspark, or --local-draft with a MODEL.")
    if args.draft in ("none", RETRIEVAL):
        raise RequestError("The benchmark compares drafting with none, so it needs a draft model.")
    if args.clients and args.peer:
        raise RequestError("Peers are measured with a single client. Leave --clients out.")
    if "transformers" in args.modes and args.dtype in ("q8", "q4"):
        raise RequestError("The transformers mode runs f32 or bf16. Leave it out, or --dtype.")
    shapes = [parse_shape(link) for link in args.link]
    if args.clients and shapes != [LinkShape(rtt=shapes[0].rtt)]:
        raise RequestError("Under load the benchmark knows only an RTT. Give --link one number.")
    for temperature in args.temperature:
        Options(seed=0, temperature=temperature)


def _describe(model: Model) -> str:
    name = f"{model.name} {model.dtype} on {model.engine}" if model.dtype else model.path.name
    beside = model.head or (model.draft and model.draft.name)
    return f"{name} with {beside}" if beside else name
