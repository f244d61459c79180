"""How an embedded verifier shares this machine with the draft model.

*Beside* it, the draft model has cores of its own in the client, and works while the verifier does.
*Inside* it, the two take turns on all cores. Either way, a prefill has all cores.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from edgespec_engines.draft.draft_model import VERIFIER_CAPACITY, DraftModel
from edgespec_engines.interface import Engine, Threaded
from edgespec_engines.models.files import Model
from edgespec_engines.profiling import speedup_with_threads, time_pass, using_threads
from edgespec_server.tuning import EmbeddedTuning as Tuning
from edgespec_server.verify.settings import VerifierSettings
from edgespec_server.verify.verifier import Verifier, load_target


class Cores(NamedTuple):
    """The threads that each model may have."""

    total: int
    verifier: int
    """With the draft model beside it."""
    draft: int


def load_embedded(model: Model, cores: Cores) -> tuple[Verifier, float]:
    """Return the verifier, and how much faster it would be with the draft model's cores too.

    It keeps `model.draft` if that is faster here. Raises `ModelError`.
    """
    settings, draft = VerifierSettings(prefill_threads=cores.total), None
    if model.draft:
        with suppress(Exception):  # the client then meets the same fault, and tells of it
            draft = DraftModel.load(model.draft, cores.total, VERIFIER_CAPACITY)
    engine = load_target(model, cores.verifier, settings)
    if draft and _time_inside(engine, draft, cores) <= _time_beside(engine, draft, cores):
        assert isinstance(engine, Threaded)
        engine.threads = cores.total
        return Verifier.profiled(engine, model, cores.total, settings, draft), 1
    if draft:
        draft.engine.close()
    verifier = Verifier.profiled(engine, model, cores.verifier, settings)
    return verifier, speedup_with_threads(engine, cores.total)


def _time_inside(engine: Engine, draft: DraftModel, cores: Cores) -> float:
    with using_threads(engine, cores.total):
        return _time_tree(engine) + Tuning.NUM_DRAFT_PASSES * draft.least_pass_s


def _time_beside(engine: Engine, draft: DraftModel, cores: Cores) -> float:
    """The draft model really runs meanwhile, since the two compete for memory."""
    is_done = threading.Event()

    def keep_drafting() -> None:
        while not is_done.is_set():
            time_pass(draft.engine, 1)

    with using_threads(draft.engine, cores.draft), ThreadPoolExecutor(1) as other:
        drafting = other.submit(keep_drafting)
        try:
            seconds = _time_tree(engine)
        finally:
            is_done.set()
    drafting.result()
    return seconds


def _time_tree(engine: Engine) -> float:
    return min(time_pass(engine, Tuning.PASS_SIZE) for _ in range(Tuning.NUM_ROUNDS))
