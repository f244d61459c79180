"""The check that lets in a family which we have not tested.

Our engines replace a library's attention and recurrences. A model that mixes tokens in any other
way would be silently wrong, so a small tree must first give what the library itself gives for each
of its paths. The probe is a dozen tokens deep. What only begins later, such as a window, is read
from the config: see `models/config/traits.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from edgespec_engines.interface import Engine, SequenceInput, Tokenizer
from edgespec_engines.models.config.traits import TRY_GGUF
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.errors import ModelError
from edgespec_protocols.sampling.sampler import Logits

_TEXT = "The river ran past the old mill, and on through the fields until it came to the sea."
_TRUNK_LENGTH = 8
# Of a row's error to its spread, averaged over the rows: rounding may tip one to other experts.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1


class Probe:
    """A tree whose first branch is rejected, and what the library itself gives for it."""

    def __init__(self, tokenizer: Tokenizer, run_plainly: Callable[[list[int]], Logits]) -> None:
        """`run_plainly` returns the logits after each of some tokens."""
        ids = tokenizer.encode(_TEXT, with_start=True)
        self._trunk, self._right = ids[:_TRUNK_LENGTH], ids[_TRUNK_LENGTH : _TRUNK_LENGTH + 3]
        self._wrong = [token for token in ids if token != self._right[0]][1:3]
        wrong = run_plainly(self._trunk + self._wrong)[_TRUNK_LENGTH:]
        self._expected = np.vstack((wrong, run_plainly(self._trunk + self._right)[_TRUNK_LENGTH:]))

    def check(self, engine: Engine) -> None:
        """Raise `ModelError` unless an empty engine gives the same."""
        expected, found = _centred(self._expected), _centred(self._run(engine))
        error = np.mean(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
        is_exact = engine.placement.precision == "f32"
        if not error <= (_FLOAT32_TOLERANCE if is_exact else _ROUNDED_TOLERANCE):  # NaN fails too
            raise ModelError(
                f"The {engine.placement.engine} engine cannot run {engine.name} exactly: in a "
                f"small tree, its logits are {error:.1%} off the library's own. {TRY_GGUF}"
            )

    def _run(self, engine: Engine) -> Logits:
        tree, (*accepted, last) = DraftTree(), self._right
        wrong, right = (_hang(tree, tokens) for tokens in (self._wrong, accepted))
        engine.forward([SequenceInput(0, self._trunk[:-1], needs_logits=False)])
        (scored,) = engine.forward([SequenceInput(0, self._trunk[-1:], [*wrong, *right])])
        engine.keep(0, right)
        (after,) = engine.forward([SequenceInput(0, [last])])
        engine.rewind(0, 0)
        return np.vstack((scored.logits[1:], after.logits))


def _hang(tree: DraftTree, tokens: Sequence[int]) -> list[Node]:
    node = tree.root
    for token in tokens:
        node = tree.add(node, token, 1)
    return node.path()


def _centred(logits: Logits) -> Logits:
    return np.asarray(logits - logits.mean(1, keepdims=True))
