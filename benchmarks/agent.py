"""A coding agent's job on the reference set-up at 50 ms, against AR and llama-server.

python -m benchmarks.agent LLAMA_CPP [--job tune] [--rounds N] [--modes MODE ...]

agent_jobs.toml fixes what the user says and what the tools return. The model writes the calls, and
each mode goes on from its own replies. Every run has a new server and a new client. A mode that is
not one of ours is taken as llama-server's flags, as in --modes "llama --spec-type ngram-mod".
"""

import argparse
import asyncio
import http.client
import json
import re
import time
import tomllib
from collections import defaultdict
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.daemon import serve
from benchmarks.llama import llama_server
from edgespec import AsyncClient, Reply, ToolCall
from edgespec._api.arguments import parse_chat, parse_options
from edgespec_engines.loading import prepare
from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_engines.tokenizer.folder_tokenizer import FolderTokenizer
from edgespec_lab.link.relay import relay
from edgespec_lab.link.shape import parse_shape

SCRIPT = tomllib.loads(Path(__file__).with_name("agent_jobs.toml").read_text(encoding="utf-8"))
LINK = parse_shape("50")
WARM_UP = [{"role": "user", "content": "Count from one to five."}]

# The device's draft, and the verifier's --local-draft.
OURS = {
    "ar": (None, "none"),
    "edgespec": (DEFAULT_DRAFT, "auto"),
    "prediction": (DEFAULT_DRAFT, "auto"),
    "retrieval": ("retrieval", "auto"),
}
# The fastest on the tuning job, of its draft model and three kinds of n-gram, alone and together.
BEST_LLAMA = (
    "--spec-type ngram-mod,draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.45 "
    "--spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 11"
)
DEFAULT_MODES = ["ar", "edgespec", "llama", "prediction"]


def describe(name, description, parameters):
    properties = {one: {"type": "string"} for one in parameters}
    schema = {"type": "object", "properties": properties, "required": parameters}
    return {"name": name, "description": description, "parameters": schema}


TOOLS = [describe(name, **tool) for name, tool in SCRIPT["tools"].items()]
GREEDY = {"temperature": 0, "seed": 0}
OPTIONS = {**GREEDY, "max_tokens": 400, "tools": TOOLS, "parallel_tool_calls": False}


@asynccontextmanager
async def ours(mode):
    draft, local_draft = OURS[mode]
    with serve(DEFAULT_TARGET, "--dtype=bf16", f"--local-draft={local_draft}") as url:
        async with (
            relay(urlsplit(url).port, LINK) as port,
            AsyncClient(f"ws://127.0.0.1:{port}", draft=draft, draft_threads=1) as client,
        ):
            await client.chat(WARM_UP, **GREEDY, max_tokens=8)
            yield lambda chat, prediction: client.chat(
                chat, **OPTIONS, prediction=prediction if mode == "prediction" else None
            )


@asynccontextmanager
async def llama(llama_cpp, flags):
    """It gets our prompt's very tokens, since it cannot show tools to this model by itself."""
    tokenizer = FolderTokenizer(Path(prepare(DEFAULT_TARGET, "bf16", engine="cpu").path))
    with llama_server(llama_cpp, DEFAULT_TARGET, "BF16", f"--threads 1 {flags}") as url:
        async with relay(urlsplit(url).port, LINK) as port:

            def ask(chat, options):
                prompt_ids = tokenizer.encode_chat(parse_chat(chat), parse_options(options, {}))
                return asyncio.to_thread(complete, port, prompt_ids, options["max_tokens"])

            await ask(WARM_UP, {"max_tokens": 8})
            yield lambda chat, _: ask(chat, OPTIONS)


def complete(port, prompt_ids, max_tokens):
    body = {"prompt": prompt_ids, "n_predict": max_tokens, "stream": True, "return_tokens": True}
    reply, started = Reply(seed=0), time.perf_counter()
    stats = reply.stats
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/completion", json.dumps(body | GREEDY))
        for line in connection.getresponse():
            if line.startswith(b"data:"):
                event, elapsed_s = json.loads(line[5:]), time.perf_counter() - started
                reply.text += event["content"]
                reply.token_ids += event["tokens"]
                stats.ttft_s = stats.ttft_s or elapsed_s
    stats.decode_s, stats.reply_tokens = elapsed_s - stats.ttft_s, event["tokens_predicted"]
    stats.prompt_tokens, stats.cached_tokens = len(prompt_ids), event["timings"]["cache_n"]
    # The arguments keep their spelling, or the next prompt would miss its cache.
    if call := re.fullmatch(r'<tool_call>.*?: "(\w+)", "arguments": (.*)}]</.*', reply.text, re.S):
        reply.text, reply.tool_calls = "", [ToolCall("call", *call.groups())]
    return reply


async def run(server, steps):
    """Return each step's reply. A prediction is the file as it stands before it is rewritten."""
    chat, replies, file_text = [{"role": "system", "content": SCRIPT["system"]}], [], None
    async with server as ask:
        for step in steps:
            chat.append({"role": "user", "content": step["user"]})
            replies.append(reply := await ask(chat, file_text if step.get("rewrites") else None))
            chat.append(reply.message)
            for call in reply.tool_calls:
                result = step.get("result", "")
                chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
                file_text = result if call.name == "read_file" else edited(file_text, call)
    return replies


def edited(text, call):
    with suppress(ValueError):  # as a call that was cut short raises
        arguments = json.loads(call.arguments)
        if text and call.name == "edit_file":
            return text.replace(arguments["old_text"], arguments["new_text"])
        return arguments.get("content", text)
    return text


def speed(replies):
    """A reply's first token comes of its prefill."""
    num_tokens = sum(one.stats.reply_tokens - 1 for one in replies)
    return num_tokens / sum(one.stats.decode_s for one in replies)


def whole_s(replies):
    return sum(one.stats.ttft_s + one.stats.decode_s for one in replies)


def show_run(mode, replies):
    num_read = sum(one.stats.prompt_tokens - one.stats.cached_tokens for one in replies)
    steps = ", ".join(f"{one.stats.reply_tokens} at {speed([one]):.1f}" for one in replies)
    print(
        f"{mode}: {speed(replies):.2f} tokens/s ({steps}), {num_read} prompt tokens read, "
        f"{whole_s(replies):.1f} s in all",
        flush=True,
    )


def report(runs):
    pooled = {mode: [reply for one in some for reply in one] for mode, some in runs.items()}
    for mode, replies in pooled.items():
        line = f"{mode:12}{speed(replies):6.2f} tokens/s"
        line += f", whole job {whole_s(replies) / len(runs[mode]):5.1f} s"
        for name in (name for name in ("ar", "llama") if name in runs and name != mode):
            line += f"; {speed(replies) / speed(pooled[name]):.2f}x {name}"
            line += f" (whole job {whole_s(pooled[name]) / whole_s(replies):.2f}x)"
        if "ar" in runs:
            pairs = zip(replies, pooled["ar"], strict=True)
            num_same = sum(own.token_ids == plain.token_ids for own, plain in pairs)
            line += f"; {num_same} of {len(replies)} replies have AR's tokens"
        print(line)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("llama_cpp")
    parser.add_argument("--job", choices=SCRIPT["jobs"], default="report")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--modes", nargs="+", default=DEFAULT_MODES)
    given, runs = parser.parse_args(), defaultdict(list)
    for number in range(given.rounds):
        for mode in given.modes[:: -1 if number % 2 else 1]:
            flags = mode.removeprefix("llama") or BEST_LLAMA
            server = ours(mode) if mode in OURS else llama(given.llama_cpp, flags)
            runs[mode].append(asyncio.run(run(server, SCRIPT["jobs"][given.job])))
            show_run(mode, runs[mode][-1])
    report(runs)


if __name__ == "__main__":
    main()
