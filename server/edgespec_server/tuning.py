"""The numbers behind the verifier's policies. They bear on speed, never on a token.

Each says where it came from. *Measured* ones were compared with other values on recorded replies.
*Judged* ones were chosen for the reason given, and no other value has been measured.
"""


class BatchTuning:
    """Who joins a pass, and with how much prefill (verify/scheduler.py, batch.py). All judged."""

    PREFILL_PASS_S = 1.0
    """A cancel takes effect between passes, so even with no reply to stall they are short."""
    MIN_PREFILL_SIZE = 24
    """A smaller pass would spend too much of its time on reading the weights."""
    MAX_PREFILL_SLOWDOWN = 2
    """Of the replies that share the pass."""
    MIN_JOINING_TOKENS = 4
    """A request that could prefill fewer in a pass had better wait."""
    HEADROOM_TOKENS = 16
    """Per running request, so that one that joins is not preempted at once."""


class CalibrationTuning:
    """From stated chances to true ones (verify/calibration.py).

    Measured: wider temperatures, shorter memories, other priors and fewer curves by depth all gave
    about the same error on the recordings of `edgespec bench --clients`.
    """

    TEMPERATURES = (0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0)
    TEMPERATURE_PRIORS = (0.03, 0.12, 0.2, 0.3, 0.2, 0.12, 0.03)
    SHIFTS = (-0.8, -0.4, 0.0, 0.4, 0.8, 1.4)
    SHIFT_PRIORS = (0.08, 0.2, 0.36, 0.22, 0.1, 0.04)
    SCALES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.01)
    SCALE_PRIORS = (0.72, 0.1, 0.05, 0.04, 0.04, 0.05)
    """Most drafters are about right. The tail is heavy, so that two sure misses raise doubt."""
    CLIENT_MEMORY = 0.98
    """The share of the evidence that is kept per token, so a client's curve covers about 50."""
    RUN_MEMORY = 0.999
    RUN_BOUNDS = (1, 2, 4, 8)
    """Runs of these lengths begin a new class, with a curve of its own."""
    MIN_SHARED_CHANCE = 0.05
    """Judged. Or one client's crowd of hopeless guesses could bend the curves that all share."""


class LocalDraftTuning:
    """What the resting rule goes by for the verifier's sources (verify/local_drafter.py)."""

    PROBE_SHARE = 0.02
    """Judged. It is less than the device's, since here a probe delays every reply."""
    COVERAGE = 0.9
    """Simulated. The chance that the target's pick is among the children that a network guesses."""
    MAX_ROUNDS = 8
    """Judged. Of passes of a network before one of the target. Only a sure run gets that far."""
    MAX_LAG = 32
    """Judged. A source that is more tokens behind is reading a prompt, and is not judged."""
    MAX_STALL = 3
    """Judged. Work counts for at most so many times its median."""
    NUM_VALUED_NODES = 32
    """Judged. The likeliest nodes hold nearly all of a tree's worth."""
    NUM_TIMES = 5
    """Judged. The median of so many runs is proof against a first one that warms kernels up."""
    MEMORY = 0.9
    """Judged. The price and the rate of tokens cover about the last ten passes."""
