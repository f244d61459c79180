"""The DSpark head as a source of drafts: one run of it becomes a tree."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np

from edgespec_engines.backends.torch.dspark.head import HeadOutput
from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.source import Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.draft.tuning import HeadTuning
from edgespec_protocols.sampling.sampler import Sampler, best_tokens, log_softmax


class DSparkSource(Source):
    """Scores children parent by parent (PCTree), below the likeliest nodes of any source."""

    trust = HeadTuning.TRUST
    is_free = False

    def __init__(self, run_head: Callable[[int, int], HeadOutput]) -> None:
        """`run_head` takes a sequence and its last token."""
        self._run_head = run_head

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self._sampler = Sampler(context.options, context.prompt_ids)

    def propose(self, demand: Demand) -> bool:
        output = self._run_head(demand.sequence, self.tree.root.token)
        parents = self.likely_nodes(max(demand.price, HeadTuning.MIN_CHANCE), output.depth)
        for _, node in islice(parents, HeadTuning.MAX_PARENTS):
            self.tree.propose(self, node, self._estimate(output, node))
        return True

    def _estimate(self, output: HeadOutput, node: Node) -> Chances:
        """The confidence head does not see the token, so it only says how sure the best is."""
        path = [above.token for above in node.path()]
        logprobs, confidence = output.guess(len(path), node.token)
        perturbed = self._sampler.perturb(logprobs, self.tree.committed + path)
        tokens = best_tokens(perturbed, HeadTuning.NUM_CANDIDATES)
        chances = np.exp(log_softmax(perturbed[tokens])) * np.exp(logprobs[tokens]).sum()
        if confidence is not None:
            best = min(float(chances[0]), 0.999)
            right, wrong = math.sqrt(best * confidence), math.sqrt((1 - best) * (1 - confidence))
            pooled = right / (right + wrong)
            chances = np.minimum(chances * (1 - pooled) / (1 - best), pooled)
            chances[0] = pooled
        pairs = zip(tokens.tolist(), chances.tolist(), strict=True)
        return {token: chance for token, chance in pairs if chance >= HeadTuning.MIN_CHANCE}
