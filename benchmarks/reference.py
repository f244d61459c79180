"""Whether an engine's greedy bf16 replies are transformers' own, and by what margin if not.

python -m benchmarks.reference prompts.jsonl MODEL ENGINE [NUM_PROMPTS]

transformers scores each reply in float32, on the same weights. Where it would have picked another
token, the margin is how far it puts that ahead of ours.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.loading import load, prepare
from edgespec_lab.prompts import counter, draw, read_prompts
from edgespec_protocols.wire.messages import ChatMessage

NUM_TOKENS = 64


def answer(engine, text):
    ids, reply = engine.tokenizer.encode_chat([ChatMessage("user", text)]), []
    while len(reply) < NUM_TOKENS and not engine.tokenizer.end_tokens & set(reply):
        (output,) = engine.forward([SequenceInput(0, reply[-1:] or ids)])
        reply.append(int(output.logits[0].argmax()))
    engine.rewind(0, 0)
    return ids, reply


@torch.inference_mode()
def main(prompts, name, engine_name, num_prompts="6"):
    model = prepare(name, "bf16", engine=engine_name)
    engine = load(model, Capacity(2048, 0, 1, 1, 2048), torch.get_num_threads())
    drawn = draw(read_prompts(Path(prompts)), int(num_prompts), counter(engine.tokenizer))
    answers = [answer(engine, prompt.text) for prompt in drawn]
    engine.close()
    reference = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32)
    for ids, reply in answers:
        tokens = torch.tensor([ids + reply[:-1]])
        logits = reference(tokens, logits_to_keep=len(reply), use_cache=False).logits[0]
        margins = logits.amax(1) - logits[range(len(reply)), reply]
        found = [f"{margin:.4f}" for margin in margins if margin]
        print(f"{len(found)} of {len(reply)} tokens differ, at margins {found}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
