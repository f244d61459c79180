"""What stands in the way of a source on the device. No clocks or sockets here."""

from edgespec._api.stats import Reason
from edgespec._draft.verifier_timing import VerifierTiming
from edgespec._tuning import DeviceRestTuning as Tuning


def is_hopeless(cost_s: float, duty: float, timing: VerifierTiming) -> bool:
    """Return whether it takes no drafts to know that they would gain nothing."""
    return cost_s >= duty * timing.pass_s or timing.price >= Tuning.HOPELESS_PRICE


def explain_rest(cost_s: float, hit_rate: float, duty: float, timing: VerifierTiming) -> Reason:
    """Return the likeliest cause, given that the source does not pay."""
    if timing.price >= Tuning.HIGH_PRICE:
        return "full verifier" if timing.is_shared else "costly drafts"
    if cost_s >= timing.pass_s / 2:
        return "slow device"
    if cost_s >= duty * timing.pass_s / 2:
        return "low duty"
    if hit_rate < Tuning.POOR_HIT_RATE:
        return "poor acceptance"
    if timing.link.uplink_bytes_per_s * timing.pass_s < Tuning.MIN_BYTES_PER_PASS:
        return "slow uplink"
    return "long link" if timing.link.rtt_s > timing.pass_s else "poor acceptance"
