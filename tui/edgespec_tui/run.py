"""`edgespec run`: one prompt, one reply."""

import dataclasses
import json
import sys
from argparse import Namespace

from edgespec import Reply, RequestError
from edgespec_tui.connect import connect, read_options, report_draft_problem
from edgespec_tui.terminal import say, write_reply


def main(args: Namespace) -> None:
    options = read_options(args)
    if args.logprobs is not None and not args.json:
        raise RequestError("Log-probabilities are part of the JSON output. Add --json.")
    prompt = _read_stdin() if args.prompt is None else args.prompt
    if not prompt.strip():
        raise RequestError("The prompt is empty. Give it as an argument or on standard input.")
    with connect(args) as client:
        stream = client.stream(prompt, **options)
        try:
            for chunk in stream:
                if not args.json:
                    write_reply(chunk.text)
        finally:
            stream.cancel()
            # Also after an interrupt or a lost connection, so that no verified text is lost.
            if stream.reply.token_ids:
                print(_to_json(stream.reply) if args.json else "")
        report_draft_problem(client, stream.reply)


def _read_stdin() -> str:
    if sys.stdin.isatty():
        say("Type the prompt, then Ctrl-D.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RequestError("Standard input is not UTF-8. Save the prompt as UTF-8.") from None


def _to_json(reply: Reply) -> str:
    document: dict[str, object] = {
        "text": reply.text,
        "token_ids": reply.token_ids,
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "stats": dataclasses.asdict(reply.stats) | {"tokens_per_s": reply.stats.tokens_per_s},
    }
    if reply.logprobs:
        document["logprobs"] = [{"logprob": one.logprob, "top": one.top} for one in reply.logprobs]
    return json.dumps(document)
