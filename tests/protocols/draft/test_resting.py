import pytest

from edgespec_protocols.draft.resting import Credit


def states(gains, *, work_s=0.5, cost=0.1):
    """Each pass takes a second."""
    credit, seen = Credit(probe_share=0.05), []
    for now, gain in enumerate(gains):
        credit.update(now)
        seen.append(credit.state)
        credit.count_work(work_s * (credit.state != "resting"))
        credit.count_pass(gain, cost)
    return seen


def test_a_dull_stretch_does_not_rest_a_source_that_pays():
    assert set(states(([1] * 5 + [0] * 12) * 10)) == {"drafting"}


def test_a_useless_source_works_for_no_more_than_its_share_of_the_time():
    seen = states([0] * 5000)
    assert "drafting" not in seen[10:]
    assert 0.5 * seen.count("probing") / len(seen) == pytest.approx(0.05, rel=0.15)


def test_a_probe_that_pays_ends_the_rest():
    seen = states([0] * 20 + [1] * 100)
    assert (seen[20], seen[-1]) == ("resting", "drafting")


def test_a_hopeless_source_rests_at_once_and_does_not_probe():
    credit = Credit(probe_share=0.05)
    for now in (0, 1000):
        credit.update(now, is_hopeless=True)
        assert credit.state == "resting"
    credit.update(1000)
    assert credit.state == "probing"
