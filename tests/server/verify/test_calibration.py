import numpy as np
import pytest

from edgespec_protocols.draft.tree import DraftTree
from edgespec_server.verify.calibration import Calibration


def guess(*chances):
    tree = DraftTree()
    for token, chance in enumerate(chances):
        tree.add(tree.root, token, chance)
    return tree.root


def calibration_error(calibration, truth, rng, count=3000, depth=1):
    """Predicts each outcome before learning it. Returns the expected calibration error."""
    predicted, hits = [], []
    for chance in rng.beta(1.2, 0.6, count):
        predicted += calibration.chances(guess(chance), depth)
        hits.append(rng.random() < truth(chance))
        calibration.observe(guess(chance), depth, 0 if hits[-1] else 9)
    bins = (np.array(predicted) * 5).astype(int)
    return np.abs(np.bincount(bins, np.subtract(predicted, hits))).sum() / count


def test_the_error_stays_small_as_a_drafter_s_honesty_changes():
    calibration, rng = Calibration(), np.random.default_rng(0)
    for truth in (lambda c: c, lambda c: 0.5 * c, lambda c: c**2 / (c**2 + (1 - c) ** 2)):
        assert calibration_error(calibration, truth, rng) < 0.03


def test_false_certainty_is_doubted_at_once_and_can_be_lived_down():
    calibration = Calibration()
    for _ in range(6):
        calibration.observe(guess(1.0), 1, 9)
    assert calibration.chances(guess(1.0), 1)[0] < 0.1
    for _ in range(40):
        calibration.observe(guess(1.0), 1, 0)
    assert calibration.chances(guess(1.0), 1)[0] > 0.8


def test_siblings_cannot_all_be_certain():
    assert sum(Calibration().chances(guess(1.0, 1.0, 1.0, 1.0), 1)) < 1.1


def test_a_liar_s_record_spares_other_clients():
    shared = Calibration()
    before, liar = shared.fork().chances(guess(0.9), 1), shared.fork()
    for _ in range(200):
        liar.observe(guess(1.0), 1, 9)
    assert liar.chances(guess(1.0), 1)[0] < 0.05
    assert shared.fork().chances(guess(0.9), 1) == pytest.approx(before, abs=0.08)


def test_each_depth_learns_its_own_bias_for_all_requests():
    shared, rng = Calibration(), np.random.default_rng(0)
    for _ in range(400):
        request = shared.fork()
        request.observe(guess(0.8), 1, 0 if rng.random() < 0.68 else 9)
        request.observe(guess(0.8), 2, 0 if rng.random() < 0.88 else 9)
    shallow, deep = (shared.fork().chances(guess(0.8), depth)[0] for depth in (1, 2))
    assert shallow < 0.72 < 0.76 < deep


def test_a_crowd_of_wrong_guesses_does_not_bend_the_shared_curve():
    shared = Calibration()
    liar, before = shared.fork(), shared.fork().chances(guess(0.3), 1)
    for _ in range(50):
        liar.observe(guess(*[1.0] * 255), 1, 999)
    assert shared.fork().chances(guess(0.3), 1) == before
