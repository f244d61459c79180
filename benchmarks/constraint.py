"""What a grammar and the parser cost for each token, early and late in a long tool call.

    python -m benchmarks.constraint [MODEL]

Only the model's tokenizer and template are used. The call's argument is a list of words, which
gives the grammar a row for each few tokens.
"""

import json
import statistics
import sys
import time

from edgespec_engines.grammar.constraint import GrammarCompiler
from edgespec_engines.grammar.lark_writer import GrammarSpec
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_protocols.reply.parser import ReplyParser
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ToolCall

LENGTHS, NUM_TIMED, NUM_ROUNDS, DEPTH = (400, 40_000), 300, 7, 4
WORDS = {"type": "array", "items": {"type": "string"}}
TOOL = {"name": "save", "parameters": {"properties": {"words": WORDS}}}


def main(model=DEFAULT_DRAFT):
    tokenizer = FolderTokenizer(prepare(model, engine="cpu").path)
    options = Options(seed=0, tools=(json.dumps(TOOL),))
    reply_format = tokenizer.template.dialect(options).reply_format
    texts = [tokenizer.reply_bytes(token) for token in range(len(tokenizer.pieces))]
    compiler = GrammarCompiler(texts, tokenizer.end_tokens)
    grammar = compiler.write(GrammarSpec(options, reply_format)).text
    arguments = json.dumps({"words": ["owl", "barn owl"] * max(LENGTHS)})
    ids = tokenizer.encode(reply_format.calls.spell([ToolCall("", "save", arguments)]))

    def measure(length):
        constraint = compiler.start(grammar)
        constraint.advance(*ids[:length])
        parser = ReplyParser(reply_format, options.offered_tools)
        parser.add(b"".join(texts[token] for token in ids[:length]).decode())
        jobs = {
            "the drafter, for a node": lambda at: (
                constraint.forced_after(ids[at : at + DEPTH]),
                constraint.allowed_after(ids[at : at + DEPTH]),
            ),
            "the verifier, for a token": lambda at: (
                constraint.advance(ids[at]),
                constraint.check(),
            ),
            "the parser, for a token": lambda at: parser.add(texts[ids[at]].decode()),
        }
        seconds = dict.fromkeys(jobs, 0.0)
        for at in range(length, length + NUM_TIMED):
            for name, job in jobs.items():
                started = time.perf_counter()
                job(at)
                seconds[name] += (time.perf_counter() - started) / NUM_TIMED
        return seconds

    rounds = [[*map(measure, LENGTHS)] for _ in range(NUM_ROUNDS)]
    print(f"ms after {LENGTHS[0]} and {LENGTHS[1]} tokens, and the median ratio")
    for name in rounds[0][0]:
        early, late = (statistics.median(1000 * one[i][name] for one in rounds) for i in (0, 1))
        ratio = statistics.median(one[1][name] / one[0][name] for one in rounds)
        print(f"{name:28}{early:7.3f}{late:7.3f}{ratio:6.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
