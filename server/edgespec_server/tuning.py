"""The numbers behind the verifier's policies. They bear on speed, never on a token.

Each says where it came from. *Measured* ones were compared with other values on recorded replies.
*Tried* ones were compared with a few others in the simulator, on real logits.
*Judged* ones were chosen for the reason given, and no other value has been measured.
"""


class BatchTuning:
    """Who joins a pass, and with how much prefill (batching/batch.py, scheduler.py). All judged."""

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
    MAX_PASSERS = 16
    """After so many, room is held for a request, except against keys that have less than its."""
    MAX_TRIES = 8
    """That may fail before a pass. Half go to the oldest, and the rest to the shortest."""
    PROTECTED_TOKENS = 32
    """What a request gains before it gives way to another key again."""
    SHORT_PASS_STEPS = 4
    """A pass that ends a prompt may be cut to the time of so many, for its first token."""
    MIN_AWAITED = 64
    """Fewer common tokens than this are computed twice, which is sooner than waiting for them."""
    MAX_BACKGROUND_SLOWDOWN = 1.03
    """Of a pass that has other work."""


class PaceTuning:
    """What a reply is owed while others speculate (verify/pace.py). Tried, with 2 to 32 clients."""

    FLOOR = 0.95
    """Of the speed of plain decoding. It leaves room for a reply that ends while it is behind."""
    FIRST_LEAD = 0.2
    """In tokens. Without one, no pass could take the risk from which leads come."""
    MAX_LEAD, MAX_DEBT = 8, 2
    """Or a fast start would excuse a long crawl, and one stall would stop all drafts for long."""
    HORIZON_PASSES = 2
    """A lead is spent, and a debt repaid, over about so many."""
    MAX_DEMAND = 0.98
    """However far behind one reply is, the others may have nodes that cost next to nothing."""
    MIN_WEIGHT = 0.4
    """However far ahead a reply is, its nodes count for so much against those of one behind."""


class CalibrationTuning:
    """From stated chances to true ones (verify/calibration.py).

    Measured: the shifts take out nearly all of the error's bias. Other memories, priors and classes
    of run all gave about the same error on recorded replies.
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
    RUN_BOUNDS = (1, 4)
    """Runs of these lengths begin a new class, with a curve of its own."""
    MIN_SHARED_CHANCE = 0.05
    """Judged. Or one client's crowd of hopeless guesses could bend the curves that all share."""
    MAX_SHARED_REPLIES = 12
    """Judged. Those curves learn from so many in a pass. More would only add to its time."""


class LocalDraftTuning:
    """When the verifier's own sources work (verify/local_drafter.py, source_account.py)."""

    COVERAGE = 0.95
    """Tried. The chance that the target's pick is among the children that a network guesses."""
    NUM_VALUED_NODES = 8
    """Tried. Of each request. The children of less likely ones seldom find a place."""
    MAX_ROUNDS = 8
    """Judged. Of passes of a network before one of the target. Only a sure run gets that far."""
    MAX_SLOWDOWN = 3
    """Judged. Nor does it start a pass once a step takes so many plain ones."""
    NUM_PRICES = 8
    """Tried. Sources go by the lowest price of so many passes."""
    MEMORY = 0.9
    """Judged. The rate of tokens covers about the last ten passes."""
    PROBE_SHARE = 0.02
    """Judged. It is less than the device's, since here a probe delays every reply."""
    PASS_WEIGHT = 0.4
    """Judged. Of a pass, against a source's credit. A draft model on a CPU costs far more tokens a
    pass than one on the device, and must outlast a dull stretch too."""
    MAX_IDLE_PASSES = 200
    """Judged. A network then runs even if it seems too slow, since only a pass can correct that."""
    MAX_LAG = 32
    """Judged. A source that is more tokens behind is reading a prompt."""
    PAYBACK_PASSES = 300
    """Measured. The time for that is charged over about so many passes, as a long reply has. With
    50, one long prompt put a draft model on a CPU to rest for the next several replies."""
    NUM_TIMES, MAX_STALL = 5, 3
    """Judged. Work counts for at most three times its median in the last five passes that had any,
    so that a first run which warms kernels up starts no rest."""


class EmbeddedTuning:
    """The step by which an embedded verifier judges where the draft model runs (embedded.py)."""

    PASS_SIZE, NUM_DRAFT_PASSES = 4, 3
    """Measured. About what a step of the default pair has on two cores."""
    NUM_ROUNDS = 3
    """Judged. The best counts. Each adds to the wait for the first reply."""
