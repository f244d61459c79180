"""Assumed cost curves, for hardware that is not at hand."""

from edgespec_engines.draft.draft_model import VERIFIER_CAPACITY
from edgespec_lab.sim.traces import Table

_MAX_NODES = 32
_ROW_SHARE_OF_PASS = 1 / 400
_NUM_LEAVES = 4
# As in Qwen3-30B-A3B, where experts are half of what a token reads. Reading is not all of a pass.
_NUM_EXPERTS, _EXPERTS_PER_TOKEN = 128, 8
_EXPERT_SHARE_OF_PASS = 1 / 3


def assumed_verifier(pass_ms: float, max_nodes: int = _MAX_NODES) -> Table:
    """Return the nearly flat curve of a dense model on a GPU."""
    return tuple(pass_ms / 1000 * (1 + _ROW_SHARE_OF_PASS * n) for n in range(1, max_nodes + 2))


def assumed_experts(pass_ms: float) -> Table:
    """Return the curve of a model with experts, whose rows each choose theirs at random.

    A pass reads every expert that any of its rows has chosen. Neighbouring tokens agree more often
    than by chance, so a real curve is somewhat flatter.
    """
    share = _EXPERTS_PER_TOKEN / _NUM_EXPERTS
    return tuple(
        seconds + pass_ms / 1000 * _EXPERT_SHARE_OF_PASS * ((1 - (1 - share) ** n) / share - 1)
        for n, seconds in enumerate(assumed_verifier(pass_ms), 1)
    )


def assumed_drafter(pass_ms: float) -> Table:
    """Return that of a draft model on a laptop."""
    return (pass_ms / 1000,) * _NUM_LEAVES


def assumed_local_drafter(pass_ms: float) -> Table:
    """Return that of the same model on the verifier's GPU, where its passes are as flat as any."""
    return assumed_verifier(pass_ms, VERIFIER_CAPACITY.max_batch - 1)
