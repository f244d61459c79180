"""The numbers behind the heads. They bear on speed, never on a token."""


class HeadTuning:
    """How a head's output becomes a tree. All are judged, and no other value has been measured."""

    TRUST = 0.5
    """The head may be the better model, so the device cannot take more than half of a guess."""
    NUM_FETCHED = 64
    """Of a row's logits, those that leave a card. Noise seldom lifts a lower one to the top."""
    MAX_STEPS = 8
    """How deep MTP and EAGLE-3 guess. The latter is trained for seven steps."""
    MIN_ROWS = 32
    """A pass has room for each request's root, and for at least this many rows."""
    MAX_PARENTS = 16
    """For DSpark. Each takes a row of the Markov head, and a pass seldom scores more nodes."""
    MIN_SURVIVAL = 0.02
    """For DSpark: of a node that it guesses below. As low as the least likely guess."""
    TIMED_REQUESTS = (1, 2, 8)
    """The passes that start the cost curve. Real ones correct it."""
