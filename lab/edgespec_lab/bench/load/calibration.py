"""How well the verifier's survivals foretell the recorded replies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from edgespec_lab.bench.load.records import Recording, Results
from edgespec_lab.bench.load.replay_device import honest
from edgespec_protocols.draft.tree import DraftTree
from edgespec_server.verify.calibration import Calibration

_NUM_NODES = 8  # the likeliest of each tree; a crowd of hopeless ones would only flatter the error
_NUM_BINS = 10

Forecast = tuple[float, bool]
"""A node's survival, and whether the reply ran through it."""


def calibration_errors(results: Results) -> dict[str, float]:
    """Return the expected calibration error overall, by temperature and by group of prompts.

    One connection plays group after group, and temperature after temperature. So each figure
    covers the time right after a switch to it.
    """
    settings, calibration = results.settings, Calibration()
    groups = [prompt.group for prompt in settings.prompts]

    def order(one: Recording) -> tuple[int, int]:
        return settings.temperatures.index(one.temperature), groups.index(groups[one.prompt])

    forecasts: defaultdict[str, list[Forecast]] = defaultdict(list)
    for recording in sorted(results.recordings, key=order):
        made = list(_forecast(recording, calibration))
        for name in ("all", f"temperature {recording.temperature:g}", groups[recording.prompt]):
            forecasts[name] += made
    return {name: expected_error(made) for name, made in forecasts.items() if made}


def expected_error(forecasts: Sequence[Forecast]) -> float:
    survivals, outcomes = np.array(forecasts).T
    bins = np.minimum(survivals * _NUM_BINS, _NUM_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, survivals - outcomes)).sum() / len(forecasts))


def _forecast(recording: Recording, calibration: Calibration) -> Iterator[Forecast]:
    """Forecast at every token, and only then learn from it."""
    tree = DraftTree()
    tree.correct_device = calibration.correct_device
    for position, token in enumerate(recording.token_ids):
        for _, block in honest(recording, position):
            tree.merge(block)
        rest = recording.token_ids[position:]
        offer = list(islice(tree.by_survival(calibration.chances, len(rest)), _NUM_NODES))
        true_path = tree.root.follow(rest)
        yield from ((survival, node in true_path) for survival, node in offer)
        calibration.observe(tree.root, token)
        tree.commit(token)
