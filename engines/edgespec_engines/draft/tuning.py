"""The numbers behind the sources in this folder. They bear on speed, never on a token.

Each says where it came from. *Measured* ones were compared with other values on recorded replies.
*Simulated* ones were tried in the simulator, where
`python -m benchmarks.tuning` shows what each is worth. *Judged* ones were chosen for the reason
given, and no other value has been measured.
"""


class ModelTuning:
    """How the draft model runs, and the chances it states (chance_estimator.py)."""

    PROFILED_SIZE = 8
    """Judged. Rows in one pass: on a CPU, more cost almost in full."""
    MAX_ROOT_ROWS = 32
    """Judged. A reply that is further behind catches up in passes of their own, worth it or not."""
    MAX_NODES = 96
    """Judged. Those that it caches for one reply, which are as deep as retrieval reaches."""
    IDLE_CONTEXTS = 2
    """Judged. What stays cached of replies that have ended: a chat, and one beside it."""
    START_SHARE = 1 / 16
    """Judged. Of a full context, for the chat's first tokens, on which models lean."""
    MIN_CHANCE = 0.02
    """Simulated. Less likely children are left out of the tree."""
    REACH, NOISE_REACH = 6, 8
    """Judged. In logits, and more per unit of temperature: a token further behind seldom wins."""
    NUM_TRANSLATED_GUESSES = 256
    """Judged. With another tokenizer: those that become the target's. Noise seldom lifts others."""
    NUM_LENGTHENING_GUESSES = 16
    """Judged. With another tokenizer: those that are tried as the rest of a longer token."""
    NUM_FREQUENT_TOKENS = 24_576
    """Measured. SmolLM2-135M's best guess is right 0.4% less often. With 16,384 it is 1%."""
    MAX_UNWANTED_RATE, UNWANTED_MEMORY = 0.08, 0.97
    """Judged. English has a rate of 0.02. Three such tokens in a row open the whole vocabulary."""
    PRIOR_WEIGHT = 2.0
    """Simulated. How firmly it starts from the model's own probabilities."""
    MEMORY = 0.99
    """Simulated. Per token, so that a change of subject shows within a reply or two."""


class GrammarTuning:
    """Drafting the text that a grammar forces (grammar_source.py). All judged."""

    PRIOR = 0.95
    """The text is certain, but the target may split it into other tokens."""
    LAST_TOKEN_PRIOR = 0.7
    """It may also join the end of that text with what follows."""
    PRIOR_WEIGHT = 10
    """In tries, after which the record counts as much."""
    MAX_ENCODED_BYTES = 32
    """Of the forced text, to find its first token. That is longer than nearly any token."""
    MIN_SURVIVAL = 0.02
    """As low as the draft model's least likely guess, since forced text costs no pass."""
    MIN_EXPECTED_SURVIVAL = 0.1
    """Of a scored node whose mask is found for a card beforehand. A mask may take a millisecond,
    and the lack of one costs a wait for the card only if the reply does come there."""
    MAX_DEPTH = 96
    """As for retrieval."""
    MAX_TREE_NODES = 768
    """More than retrieval's, which then cannot crowd it out."""
