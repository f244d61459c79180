"""The numbers behind the policies that both sides share. They bear on speed, never on a token.

Each says where it came from. *Simulated* ones were tried in the simulator, where
`python -m benchmarks.tuning` shows what each is worth. *Tried* ones were compared with a few other
values there, on real logits. *Judged* ones were chosen for the reason given, and no other value has
been measured.
"""

from collections.abc import Mapping


class RestTuning:
    """When a source rests (resting.py). Credit is in tokens."""

    PROBE_CREDIT = 0.25
    """Simulated. On the device, a probe outlasts 5 useless passes."""
    PROVEN_CREDIT = 0.75
    """Simulated. A source starts with this much, and a probe that reaches it has succeeded."""
    MAX_CREDIT = 1.5
    """Simulated. On the device, a good source outlasts 30 useless passes."""
    MIN_REST_S = 2.0
    """Simulated. Any shorter, and a cheap source would hardly stop probing."""


class CostTuning:
    """How a cost curve follows the passes that it is shown (pass_cost.py). All judged."""

    DRIFT_RATE = 0.25
    """The share of an error that moves all sizes: a longer context shows within a few passes."""
    SHAPE_RATE = 0.1
    """The further share that moves the pass's own size. It is less, as shapes seldom change."""
    NEIGHBOURHOOD = 0.1
    """Sizes within this fraction of each other learn together, since large ones are run rarely."""
    MAX_RESHAPING = 4
    """Neighbours that disagree never settle, and would push the sizes beside them without end."""


class RetrievalTuning:
    """What retrieval guesses, and with what chance (retrieval/source.py, record.py).

    Judged, unless noted.
    """

    RUN_BOUNDS = (1, 2, 3, 4, 6, 10, 20, 40)
    """Matches keep a record by their length, in classes that widen as the chance levels off."""
    PRIORS = (0.05, 0.15, 0.3, 0.45, 0.6, 0.72, 0.85, 0.93, 0.97)
    """The chance in each class, until its record says otherwise."""
    CARRIED_LEVELS = 3
    """A match that was long before an edit starts this many classes higher."""
    PREDICTED_LEVELS = 2
    """One in the caller's prediction starts this many higher."""
    EARLIER_LEVELS = 1
    """One in another chat starts this many lower."""
    MIN_FRESH_RUN = 2
    """Tried, on editing jobs. A match this long goes before a copy that has broken off."""
    RIVAL_SHARE = 0.25
    """Of those chances, for a guess that a better match contradicts."""
    MAX_GUESSES = 2
    """Tried. Below one node. A third is seldom scored."""
    EDIT_PRIORS: Mapping[str, float] = {"replacement": 0.6, "replaced": 0.35, "detour": 0.9}
    """That a known edit is made again, that it is not, and that it goes on once it has begun."""
    PRIOR_WEIGHT = 6.0
    """In tries. It is small, since how much a reply copies differs from one to the next."""
    MEMORY = 0.99
    """Per try, so that a record covers about the last hundred."""
    MIN_SURVIVAL = 0.03
    """Tried. Less likely guesses would seldom be scored, and would cost their Python."""
    MAX_DEPTH = 96
    """Three quarters of the nodes that a verifier scores in a pass."""
    MAX_TREE_NODES = 512
    """Bounds the time of one proposal."""


class HistoryTuning:
    """How much retrieval keeps of past requests (retrieval/history.py). All judged.

    A token takes about 20 bytes, and most text is kept in two spellings.
    """

    MAX_PROMPT_TOKENS = 2**16
    """The latest ones. It bounds the time and the memory that a long prompt takes."""
    MAX_OWNER_TOKENS = 2**18
    """Beyond this, the next addition drops the older half. Four chats of 30,000 tokens fit."""
    MAX_TOKENS = 2**23
    """Of all owners, about 170 MB, or 50 long chats. The least recent gives way."""
    TABLE_TOKENS = 100_000
    """An owner's hash tables take as much room as so many."""
    MAX_GROWTH = 3
    """Of a passage as it is escaped. Only text that is mostly control characters grows more."""
    MIN_PASSAGE_TOKENS = 16
    """A shorter message joins the next, which bounds the number of passages."""
    MAX_PASSAGE_TOKENS = 1024
    """Text without end tokens is cut too, so no more than this is indexed again as it grows."""


class RecyclingTuning:
    """What recycling guesses, and with what chance (recycling.py, recycled_rows.py).

    *Fitted* ones best explain the tokens of twelve replies to prompts that no figure is taken on.
    """

    GRAM_WEIGHTS = (1.4, 1.8, 3.5)
    """Fitted. For the row after the last token, the last two and the last three."""
    REJECTED_WEIGHT, RUNNER_UP_WEIGHT = 0.75, 0.3
    """Fitted."""
    SPREAD = 1.5
    """Fitted. A row is from another context, so its probabilities are taken at this temperature."""
    ROW_LENGTH = 12
    """Judged. Twice as many tokens hold the pick hardly more often."""
    LOGIT_ERROR = 1.5
    """Tried. How far a row's logits are from the true ones, in units of the sampling noise."""
    COVERAGE = 0.9
    """Judged. Below a node whose children have this chance already, it would add nothing."""
    MIN_SURVIVAL = 0.005
    """Tried. The floor, where nodes are next to free."""
    GUESS_S = 50e-6
    """Measured. The Python that a guess takes in all. It counts under load."""
    MIN_SHARE_OF_PRICE = 0.7
    """Tried. Under the price too, since calibration may raise a guess."""
    MIN_PARENT_FACTOR = 3.0
    """Tried. A node's best child seldom has more than a third of its survival."""
    MAX_DEPTH = 96
    """Judged. As for retrieval, below whose guesses it may go on."""
    MAX_OVERHEARD = 128
    """Judged. Of a device's nodes per pass, so that they cost others no more than scored ones."""
    MAX_GRAMS = 2**17
    """Judged. About 40 MB."""


class MatchTuning:
    """How retrieval finds what a reply copies (retrieval/matching.py, corpus.py, edits.py).

    Judged, unless noted.
    """

    GRAM_LENGTHS = (1, 2, 4, 8)
    """Tried. Longer matches need no index, since cursors follow them."""
    PLACES_PER_GRAM = 3
    """The latest ones. With the next, this fixes the cost of a token."""
    MAX_PROBES = 8
    """Of a hash chain, in which other grams may stand between those places."""
    REPLY_TOKENS = 2**12
    """What a reply's own index is sized for. A longer reply's chains hold several grams each."""
    MAX_PREDICTED_TOKENS = 2**15
    """Bounds the time and the memory that a prediction takes. Few replies are longer."""
    NUM_CURSORS = 8
    MIN_EDIT_STRENGTH = 8
    """A match this long is a copy, and so survives a mismatch. Common phrases are shorter."""
    CARRIED_SHARE = 0.5
    """Tried, on editing jobs. What a copy keeps of its strength for each token that differs."""
    MAX_CARRIED = 32
    """Of a match's length across an edit, so that a copy which has ended fades in a few tokens."""
    MAX_SKIPPED = 6
    """The tokens that an edit may delete, which covers a long name."""
    MAX_WRITTEN = 8
    """The tokens that an edit may write, and still be expected again."""
    RESUMING_TOKENS = 2
    """An edit is over once so many match again. One may do so by chance, as an underscore does."""
