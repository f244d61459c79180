"""The device's own work per token, outside the draft model, by the length of the context.

python -m benchmarks.context
"""

import statistics
import time
from pathlib import Path

from edgespec._draft.drafter import Drafter
from edgespec._draft.sources import make_sources
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.sampling.options import Options

NUM_TOKENS, PASSES_PER_TOKEN, NUM_ROUNDS = 40, 2, 4


def own_seconds(model, prompt_ids, reply):
    engine, drafter, forward = model.engine, Drafter(make_sources(model)), model.engine.forward
    drafter.begin(
        DraftContext(prompt_ids, Options(seed=0, temperature=0), len(engine.tokenizer.pieces), ())
    )
    while any(source.lag for source in drafter.sources):
        drafter.propose(DraftTiming())
    passes = []

    def timed(inputs):
        started, outputs = time.perf_counter(), forward(inputs)
        passes.append(time.perf_counter() - started)
        return outputs

    engine.forward, started = timed, time.perf_counter()
    for token in reply:
        drafter.update([token])
        for _ in range(PASSES_PER_TOKEN + 1):  # the first is retrieval's
            drafter.propose(DraftTiming())
    engine.forward = forward
    drafter.end()
    return (time.perf_counter() - started - sum(passes)) / len(reply)


if __name__ == "__main__":
    model = DraftModel.load(prepare(DEFAULT_DRAFT, is_draft=True), threads=1)
    docs = Path(__file__).parents[1] / "docs"
    ids = model.engine.tokenizer.encode("".join(map(Path.read_text, sorted(docs.glob("*.md")))))
    seconds = {400: [], 4000: []}
    for number in range(NUM_ROUNDS):
        end = 4000 + number * NUM_TOKENS
        for length in sorted(seconds, reverse=bool(number % 2)):
            reply = ids[end : end + NUM_TOKENS]
            seconds[length].append(own_seconds(model, ids[end - length : end], reply))
    for length, values in seconds.items():
        print(f"{length} tokens of context: {1000 * statistics.mean(values):.2f} ms a token")
