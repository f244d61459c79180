"""What each precision of the default target costs in quality, on Spec-Bench's news articles.

python -m benchmarks.precision LLAMA_CPP question.jsonl
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.llama import gguf_of
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_engines.machine.cores import num_cores
from edgespec_engines.models.catalog import DEFAULT_TARGET
from edgespec_lab.prompts import read_prompts
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.sampling.scores import log_softmax

SETTINGS = ["f32", "bf16", "q8", "q4", "Q4_0"]  # the last is llama.cpp's
NUM_TEXTS, NUM_TOKENS = 10, 200


def score(engine, ids):
    """Return the log-probabilities before each token but the first. Only nodes all have logits."""
    chain = [Node(ids[0])]
    for token in ids[1:-1]:
        chain.append(Node(token, parent=chain[-1]))
    (output,) = engine.forward([SequenceInput(0, ids[:1], chain[1:])])
    engine.rewind(0, 0)
    return log_softmax(output.logits).astype(np.float32)


def main(llama_cpp, questions):
    articles = [one.text for one in read_prompts(questions) if one.group == "summarization"]
    texts = reference = None
    for dtype in SETTINGS:
        capacity = Capacity(NUM_TOKENS, 0, 1, NUM_TOKENS, NUM_TOKENS)
        if dtype.islower():
            model = prepare(DEFAULT_TARGET, dtype, engine="cpu")
        else:
            model = prepare(str(gguf_of(llama_cpp, DEFAULT_TARGET, dtype)))
        engine = load(model, capacity, num_cores())
        texts = texts or [engine.tokenizer.encode(one)[:NUM_TOKENS] for one in articles[:NUM_TEXTS]]
        logprobs = np.concatenate([score(engine, ids) for ids in texts])
        engine.close()
        reference = logprobs if reference is None else reference
        truth = [token for ids in texts for token in ids[1:]]
        perplexity = np.exp(-logprobs[np.arange(len(truth)), truth].mean())
        divergence = (np.exp(reference) * (reference - logprobs)).sum(1).mean()
        agreement = (logprobs.argmax(1) == reference.argmax(1)).mean()
        print(
            f"{dtype}: perplexity {perplexity:.3f}, KL from f32 {divergence:.5f}, "
            f"same best token {agreement:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
