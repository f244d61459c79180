"""How often drafts change a greedy bf16 reply on each engine, and by what margin.

python -m benchmarks.ties prompts.jsonl [MODEL]

Each plain reply is scored again in passes of five tokens, as if all its drafts had been right.
"""

import sys
from pathlib import Path

import numpy as np

from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_engines.models.catalog import DEFAULT_TARGET
from edgespec_lab.prompts import counter, draw, read_prompts
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.wire.messages import ChatMessage

NUM_PROMPTS, NUM_TOKENS, WIDTH = 12, 64, 5


def plain_logits(engine, token):
    rows = []
    while len(rows) < NUM_TOKENS - 1 and token not in engine.tokenizer.end_tokens:
        rows.append(engine.forward([SequenceInput(0, [token])])[0].logits[0])
        token = int(rows[-1].argmax())
    return np.array(rows)


def wide_logits(engine, tokens):
    rows = []
    for start in range(0, len(tokens), WIDTH):
        tree = DraftTree()
        chain = [tree.root]
        for token in tokens[start + 1 : start + WIDTH]:
            chain.append(tree.add(chain[-1], token, 1))
        rows += list(engine.forward([SequenceInput(0, [tokens[start]], chain[1:])])[0].logits)
        engine.keep(0, chain[1:])
    return np.array(rows)


def compare(engine, text):
    """Return the largest change of a logit, and the plain margin at the first difference if any."""
    ids = engine.tokenizer.encode_chat([ChatMessage("user", text)])
    first = int(engine.forward([SequenceInput(0, ids)])[0].logits[0].argmax())
    plain = plain_logits(engine, first)
    engine.rewind(0, len(ids))
    wide = wide_logits(engine, [first, *plain[:-1].argmax(1).tolist()])
    engine.rewind(0, 0)
    margins = [
        one.max() - one[other.argmax()]
        for one, other in zip(plain, wide, strict=True)
        if one.argmax() != other.argmax()
    ]
    return np.abs(plain - wide).max(), margins[:1]


def main(prompts, model=DEFAULT_TARGET):
    for name in ("cpu", "torch", "llama"):
        engine = load(prepare(model, "bf16", engine=name), Capacity(2048, 0, 1, WIDTH, 2048), 1)
        drawn = draw(read_prompts(Path(prompts)), NUM_PROMPTS, counter(engine.tokenizer))
        changes, margins = zip(*(compare(engine, prompt.text) for prompt in drawn), strict=True)
        engine.close()
        found = [f"{margin:.4f}" for some in margins for margin in some]
        print(
            f"{name}: logits move by up to {max(changes):.3f}; "
            f"{len(found)} of {len(drawn)} replies differ, at margins {found}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
