import numpy as np
import pytest

from edgespec_protocols.draft.tree import DraftTree
from edgespec_server.verify.calibration import Calibration


def guess(calibration, *chances, run=0):
    tree = DraftTree()
    tree.correct_device, tree.root.run = calibration.correct_device, run
    for token, chance in enumerate(chances):
        tree.add(tree.root, token, chance)
    return tree.root


def forecast(calibration, *chances, run=0):
    return calibration.chances(guess(calibration, *chances, run=run))


def learn(calibration, chances, token, run=0):
    calibration.observe(guess(calibration, *chances, run=run), token)


def calibration_error(calibration, truth, rng, count=3000):
    """Predicts each outcome before learning it. Returns the expected calibration error."""
    predicted, hits = [], []
    for chance in rng.beta(1.2, 0.6, count):
        predicted += forecast(calibration, chance)
        hits.append(rng.random() < truth(chance))
        learn(calibration, [chance], 0 if hits[-1] else 9)
    bins = (np.array(predicted) * 5).astype(int)
    return np.abs(np.bincount(bins, np.subtract(predicted, hits))).sum() / count


def test_the_error_stays_small_as_a_drafter_s_honesty_changes():
    calibration, rng = Calibration(), np.random.default_rng(0)
    for truth in (lambda c: c, lambda c: 0.5 * c, lambda c: c**2 / (c**2 + (1 - c) ** 2)):
        assert calibration_error(calibration, truth, rng) < 0.03


def test_false_certainty_is_doubted_at_once_and_can_be_lived_down():
    calibration = Calibration()
    for _ in range(6):
        learn(calibration, [1.0], 9)
    assert forecast(calibration, 1.0)[0] < 0.1
    for _ in range(40):
        learn(calibration, [1.0], 0)
    assert forecast(calibration, 1.0)[0] > 0.8


def test_siblings_cannot_all_be_certain():
    assert sum(forecast(Calibration(), 1.0, 1.0, 1.0, 1.0)) < 1.1


def test_a_liar_s_record_spares_other_clients():
    shared = Calibration()
    before, liar = forecast(shared.fork(), 0.9), shared.fork()
    for _ in range(200):
        learn(liar, [1.0], 9)
    assert forecast(liar, 1.0)[0] < 0.05
    assert forecast(shared.fork(), 0.9) == pytest.approx(before, abs=0.08)


def test_each_length_of_run_learns_its_own_bias_for_all_requests():
    shared, rng = Calibration(), np.random.default_rng(0)
    for _ in range(400):
        request = shared.fork()
        learn(request, [0.8], 0 if rng.random() < 0.68 else 9, run=0)
        learn(request, [0.8], 0 if rng.random() < 0.88 else 9, run=5)
    after_miss, in_run = (forecast(shared.fork(), 0.8, run=run)[0] for run in (0, 5))
    assert after_miss < 0.72 < 0.76 < in_run


def test_a_crowd_of_wrong_guesses_does_not_bend_the_shared_curve():
    shared = Calibration()
    liar, before = shared.fork(), forecast(shared.fork(), 0.3)
    for _ in range(50):
        learn(liar, [1.0] * 255, 999)
    assert forecast(shared.fork(), 0.3) == before
