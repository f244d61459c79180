"""The makers' own SDKs behind one interface, so that one test can run through all of them."""

import http.client
import json
from typing import NamedTuple

import anthropic
import ollama
import openai

SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
"""In the order into which Ollama's SDK would put it."""
WEATHER = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}


class Said(NamedTuple):
    text: str
    reasoning: str
    calls: list
    """Each has an id, a name and its arguments."""
    is_cut: bool
    num_tokens: int


class Sdk:
    """Holds a chat in its API's own shape. `ask` adds the reply to it as the SDK gave it."""

    def __init__(self, port, key="key", **settings):
        self.api, self.chat = self.connect(f"http://127.0.0.1:{port}", key, settings), []

    def say(self, text):
        self.chat.append({"role": "user", "content": text})
        return self


class OpenAi(Sdk):
    error = openai.APIError

    def connect(self, url, key, settings):
        return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, **settings)


class Chat(OpenAi):
    def arguments(self, tools=False, max_tokens=200, schema=None, **extra):
        given = {"model": "any", "messages": self.chat, "max_tokens": max_tokens}
        if tools:
            given["tools"] = [{"type": "function", "function": WEATHER}]
        if schema:
            wanted = {"name": "reply", "schema": schema}
            given["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return given | {"extra_body": extra}

    def open(self, **options):
        return self.api.chat.completions.create(**self.arguments(**options), stream=True)

    def ask(self, stream=False, **options):
        if stream:
            given = self.arguments(**options) | {"stream_options": {"include_usage": True}}
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.api.chat.completions.create(**given, stream=True):
                state.handle_chunk(chunk)
            whole = state.current_completion_snapshot
        else:
            whole = self.api.chat.completions.create(**self.arguments(**options))
        (choice,) = whole.choices
        self.chat.append(message := choice.message)
        functions = [(one.id, one.function) for one in message.tool_calls or ()]
        calls = [(key, one.name, json.loads(one.arguments)) for key, one in functions]
        facts = choice.finish_reason == "length", whole.usage.completion_tokens
        return Said(message.content or "", getattr(message, "reasoning", ""), calls, *facts)

    def answer(self, calls, results):
        for (call_id, *_), result in zip(calls, results, strict=True):
            self.chat.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Responses(OpenAi):
    def arguments(self, tools=False, max_tokens=200, schema=None, **extra):
        given = {"model": "any", "input": self.chat, "max_output_tokens": max_tokens}
        if tools:
            given["tools"] = [{"type": "function", **WEATHER}]
        if schema:
            given["text"] = {"format": {"type": "json_schema", "name": "reply", "schema": schema}}
        return given | {"extra_body": extra}

    def open(self, **options):
        return self.api.responses.create(**self.arguments(**options), stream=True)

    def ask(self, stream=False, **options):
        if stream:
            with self.api.responses.stream(**self.arguments(**options)) as events:
                *earlier, last = events
            whole = last.response
            deltas = [one.delta for one in earlier if one.type == "response.output_text.delta"]
            assert "".join(deltas) == whole.output_text
        else:
            whole = self.api.responses.create(**self.arguments(**options))
        self.chat += whole.output
        thoughts = [one.content[0].text for one in whole.output if one.type == "reasoning"]
        calls = [
            (one.call_id, one.name, json.loads(one.arguments))
            for one in whole.output
            if one.type == "function_call"
        ]
        facts = whole.status == "incomplete", whole.usage.output_tokens
        return Said(whole.output_text, "".join(thoughts), calls, *facts)

    def answer(self, calls, results):
        for (call_id, *_), result in zip(calls, results, strict=True):
            self.chat.append({"type": "function_call_output", "call_id": call_id, "output": result})


class Messages(Sdk):
    error = anthropic.APIError

    def connect(self, url, key, settings):
        return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, **settings)

    def arguments(self, tools=False, max_tokens=200, schema=None, **extra):
        given = {"model": "any", "messages": self.chat, "max_tokens": max_tokens}
        if tools:
            tool = {"name": "weather", "description": WEATHER["description"]}
            given["tools"] = [tool | {"input_schema": SCHEMA}]
        if schema:
            given["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return given | {"extra_body": extra}

    def open(self, **options):
        return self.api.messages.create(**self.arguments(**options), stream=True)

    def ask(self, stream=False, **options):
        if stream:
            with self.api.messages.stream(**self.arguments(**options)) as events:
                whole = events.get_final_message()
        else:
            whole = self.api.messages.create(**self.arguments(**options))
        self.chat.append({"role": "assistant", "content": whole.content})
        text, thought = (
            "".join(getattr(one, kind) for one in whole.content if one.type == kind)
            for kind in ("text", "thinking")
        )
        calls = [(one.id, one.name, one.input) for one in whole.content if one.type == "tool_use"]
        is_cut = whole.stop_reason == "max_tokens"
        return Said(text, thought, calls, is_cut, whole.usage.output_tokens)

    def answer(self, calls, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": call[0], "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        self.chat.append({"role": "user", "content": blocks})


class Ollama(Sdk):
    error = ollama.ResponseError

    def connect(self, url, key, settings):
        return ollama.Client(url, headers={"Authorization": f"Bearer {key}"}, **settings)

    def arguments(self, tools=False, max_tokens=200, schema=None, **extra):
        given = {"model": "any", "messages": self.chat, "format": schema}
        given["tools"] = [{"type": "function", "function": WEATHER}] if tools else None
        return given | {"options": {"num_predict": max_tokens, **extra}}

    def open(self, **options):
        return self.api.chat(**self.arguments(**options), stream=True)

    def ask(self, stream=False, **options):
        lines = [*self.open(**options)] if stream else [self.api.chat(**self.arguments(**options))]
        assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
        text = "".join(line.message.content for line in lines)
        thought = "".join(line.message.thinking or "" for line in lines)
        made = [one for line in lines for one in line.message.tool_calls or ()]
        self.chat.append(
            ollama.Message(role="assistant", content=text, thinking=thought, tool_calls=made)
        )
        calls = [(None, one.function.name, one.function.arguments) for one in made]
        return Said(text, thought, calls, lines[-1].done_reason == "length", lines[-1].eval_count)

    def answer(self, calls, results):
        for (_, name, _), result in zip(calls, results, strict=True):
            self.chat.append({"role": "tool", "tool_name": name, "content": result})


SDKS = [Chat, Responses, Messages, Ollama]


def fetch(port, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, {"Authorization": "Bearer key"} | headers)
    response = connection.getresponse()
    return response.status, response.read(), response.headers


def post(port, path, status=200, **body):
    """Returns the JSON of the response, or of each event of its stream."""
    found, data, headers = fetch(port, "POST", path, json.dumps(body))
    assert found == status, data
    if "event-stream" not in headers["Content-Type"]:
        return json.loads(data)
    return [json.loads(line[5:]) for line in data.splitlines() if line.startswith(b"data: {")]
