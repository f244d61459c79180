"""A user's program, written against release 0.1. Do not adapt it to a later one.

It takes a verifier's URL and a draft model, and prints what it gets as JSON.
"""

import asyncio
import dataclasses
import json
import sys
from typing import Literal

import edgespec

URL, DRAFT = sys.argv[1:]
SAMPLING = {
    "seed": 7,
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.1,
    "max_tokens": 40,
    "stop": ["never"],
    "timeout": 60,
}


@dataclasses.dataclass
class Verdict:
    answer: Literal["yes", "no"]


def weather(city: Literal["Bergen", "Oslo"]) -> str:
    """Look the weather up."""
    return f"Rain in {city}."


def ask(client):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    reply = client.chat(chat, logprobs=2, **SAMPLING)
    with client.stream(chat, **SAMPLING) as stream:
        streamed = "".join(chunk.text for chunk in stream)
    return {
        "target": [client.model, client.context_length, client.draft_problem],
        "reply": [reply.token_ids, reply.finish_reason, reply.seed, streamed == reply.text],
        "usage": [reply.usage.total_tokens, reply.stats.prompt_tokens, reply.stats.reply_tokens],
        "rivals": [rival.token_id for rival in reply.logprobs[0].top],
        "completion": client.complete("Once", seed=1, max_tokens=8).token_ids,
        "pattern": client.chat("A number?", regex="[0-9]{4}", seed=1).text,
        "grammar": client.chat("Which?", grammar='start: "left" | "right"', seed=1).text,
        "parsed": client.parse("Well?", Verdict, seed=1, max_tokens=200).answer,
    }


def use_tools(client):
    options = {"seed": 1, "tool_choice": "weather", "parallel_tool_calls": False, "max_tokens": 80}
    with edgespec.Toolbox([weather]) as toolbox:
        transcript = client.act("Is it wet?", toolbox, max_steps=2, **options)
    return transcript.messages


def fail(client):
    kinds = []
    for attempt in (lambda: client.chat("x" * 5000), lambda: edgespec.Client(URL, draft=None)):
        try:
            attempt()
        except edgespec.EdgespecError as error:
            kinds.append(type(error).__name__)
    return kinds


async def ask_at_once():
    async with edgespec.AsyncClient(URL, api_key="key", draft="retrieval") as client:
        asking = (client.chat("Count.", seed=seed, max_tokens=12) for seed in range(3))
        return [reply.token_ids for reply in await asyncio.gather(*asking)]


with edgespec.Client(URL, api_key="key", draft=DRAFT, draft_threads=1, timeout=120) as client:
    results = ask(client) | {"tools": use_tools(client), "errors": fail(client)}
print(json.dumps(results | {"at once": asyncio.run(ask_at_once())}))
