"""The two clients. They differ only in how they wait."""

import asyncio
import os
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar, Unpack
from weakref import WeakSet

from edgespec._api import arguments
from edgespec._api.arguments import Chat, ReplyOptions
from edgespec._api.reply import Reply
from edgespec._api.stream import AsyncStream, BaseStream, Stream
from edgespec._network.request import NO_EXTRAS, Extras, Prompt
from edgespec._network.session import CLOSED
from edgespec._runtime.background_loop import BackgroundLoop, in_thread
from edgespec._runtime.device import ClientSettings, Device
from edgespec._runtime.embedded_verifier import EmbeddedSettings
from edgespec._runtime.pairing import Confirm
from edgespec._tools.live.live_input import LiveInput
from edgespec._tools.live.live_loop import LiveLoop
from edgespec._tools.tool_loop import DEFAULT_MAX_STEPS, Listener, ToolLoop, Transcript
from edgespec._tools.toolbox import Toolbox
from edgespec_engines.models.catalog import AUTO, Dtype, EngineName
from edgespec_engines.models.files import Progress, no_progress
from edgespec_protocols.errors import LinkError, RequestError
from edgespec_protocols.sampling.options import usable_defaults

if TYPE_CHECKING:
    from edgespec._api.typed_output import TypedOutput

S = TypeVar("S", bound=BaseStream)
T = TypeVar("T")


class _BaseClient:
    """What both clients share: their settings, their device, and how a reply starts."""

    def __init__(
        self,
        server: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        draft: str | None = AUTO,
        draft_engine: EngineName | None = None,
        draft_threads: int | None = None,
        draft_duty: float = 1.0,
        model: str | None = None,
        engine: EngineName | None = None,
        dtype: Dtype | None = None,
        threads: int | None = None,
        progress: Progress = no_progress,
        confirm: Confirm | None = None,
    ) -> None:
        """
        Args:
            server: A verifier's `ws://HOST:PORT`. Without it, one is started on this machine.
            api_key: The key that `server` asks for.
            ca_file: A PEM file of the authority that signed its certificate, if that is private.
            timeout: The seconds that a whole reply may take. By default there is no limit.
            draft: The draft model (a hub id, a folder or a GGUF file), "auto" for the one that
                the verifier recommends, "retrieval" for retrieval alone, or None to draft nothing.
                If it fails to load, replies come without it and `draft_problem` says why.
            draft_engine: What runs the draft model. By default, the best for it.
            draft_threads: Threads for the draft model.
            draft_duty: The largest share of the time that the draft model may work, from 0.01
                to 1. Less saves battery, and costs speed.
            model: The embedded verifier's model.
            engine: What runs it, as for `draft_engine`.
            dtype: Its precision: "f32", "bf16", "q8" or "q4".
            threads: Its threads. By default, it shares all cores with the draft model in the way
                that is fastest here.
            progress: Called with a label, bytes done and bytes in all, as models are fetched.
            confirm: Asked, with its name, whether a model that `server` recommends may be
                downloaded. By default, none is.
        """
        self._timeout_s = arguments.check_timeout(timeout)
        self._settings = ClientSettings(
            server=server,
            api_key=api_key,
            ca_file=ca_file,
            draft=draft,
            draft_engine=draft_engine,
            draft_threads=draft_threads,
            draft_duty=draft_duty,
            embedded=EmbeddedSettings(model, engine, dtype, threads),
            progress=progress,
            confirm=confirm,
        )
        self._live_loops = WeakSet[LiveLoop]()
        self._opened = self._open()

    @property
    def model(self) -> str:
        """The name of the verifier's model."""
        return self._device.session.target.model

    @property
    def runs_on(self) -> str | None:
        """Its engine, device and precision, in words. None if the verifier is too old to say."""
        placement = self._device.session.target.placement
        return str(placement) if placement else None

    @property
    def model_options(self) -> dict[str, float]:
        """The sampling options that its makers recommend. They apply unless you set them."""
        return usable_defaults(self._device.session.target.sampling or {})

    @property
    def context_length(self) -> int:
        """The tokens that a prompt and its reply may have together."""
        return self._device.session.target.context_length

    @property
    def draft_problem(self) -> str | None:
        """Why the draft model did not load, if it did not."""
        return self._device.session.draft_problem

    def prefill(self, chat: Chat, **options: Unpack[ReplyOptions]) -> None:
        """Have both ends compute a prompt ahead of time, so that its reply begins sooner.

        Call this whenever the user's text changes, with what `stream` would get. It returns at
        once, and only the latest call counts, so an empty list ends it. The verifier sees the text,
        whether or not it is sent in the end. A bad message or option raises `RequestError`.
        """
        system, turns = arguments.parse_system(options.get("system")), arguments.parse_chat(chat)
        checked = arguments.parse_options(arguments.for_verifier(options), self.model_options)
        self._device.session.prefill(turns and [*system, *turns], checked)

    @property
    def _device(self) -> Device:
        if self._opened is None:
            raise LinkError("The client is not connected. Use `async with`, or await `connect()`.")
        return self._opened

    def _open(self) -> Device | None:
        """Return the device, if this kind of client opens it as it is made."""
        return None

    def _start(
        self, kind: type[S], prompt: Prompt, options: ReplyOptions, extras: Extras = NO_EXTRAS
    ) -> S:
        timeout_s = arguments.check_timeout(options.get("timeout")) or self._timeout_s
        prompt = arguments.with_system(prompt, options.get("system"))
        prediction = arguments.parse_text(options.get("prediction"), "prediction")
        checked = arguments.parse_options(arguments.for_verifier(options), self.model_options)
        return kind(
            self._device, prompt, checked, timeout_s, extras._replace(prediction=prediction)
        )

    def _start_step(
        self, chat: Chat, extras: Extras = NO_EXTRAS, /, **options: Unpack[ReplyOptions]
    ) -> AsyncStream:
        return self._start(AsyncStream, arguments.parse_chat(chat), options, extras)

    def _make_loop(
        self,
        chat: Chat,
        toolbox: Toolbox,
        listener: Listener | None,
        live_input: LiveInput | None,
        idle_plans: bool,
    ) -> ToolLoop | LiveLoop:
        steps = ToolLoop(self._start_step, chat, toolbox, listener, idle_plans=idle_plans)
        if live_input is None:
            return steps
        self._live_loops.add(live_loop := LiveLoop(steps, live_input))
        return live_loop

    def _end_live_loops(self) -> None:
        """One that waits for input has no reply through which to hear of the closing."""
        for live_loop in list(self._live_loops):
            live_loop.fail(LinkError(CLOSED))


class Client(_BaseClient):
    """A connection to a verifier, and the draft model that speeds it up. Threads may share it.

    Making one loads the models and connects. It raises `ModelError` if the embedded verifier's
    model cannot be had, and `LinkError` if the verifier cannot be reached.
    """

    def stream(self, chat: Chat, **options: Unpack[ReplyOptions]) -> Stream:
        """Start a reply to a chat. A bad message or option raises `RequestError`."""
        return self._start(Stream, arguments.parse_chat(chat), options)

    def chat(self, chat: Chat, **options: Unpack[ReplyOptions]) -> Reply:
        """Return the whole reply to a chat, or raise an `EdgespecError`."""
        return _finish(self.stream(chat, **options))

    def parse(self, chat: Chat, kind: type[T], **options: Unpack[ReplyOptions]) -> T:
        """Return the reply as an instance of `kind`, or raise an error such as `ParseError`."""
        output = _ask_for(kind, options)
        return output.read(self.chat(chat, **options))

    def act(
        self,
        chat: Chat,
        toolbox: Toolbox,
        *,
        max_steps: int = DEFAULT_MAX_STEPS,
        listener: Listener | None = None,
        live_input: LiveInput | None = None,
        idle_plans: bool = False,
        **options: Unpack[ReplyOptions],
    ) -> Transcript:
        """Reply and run tools until the model answers. `listener` hears each chunk and result.

        With `live_input`, the user's next message comes from there, and the model starts on it
        before it is whole. With `idle_plans`, the model plans its next step while a tool runs.
        """
        steps = self._make_loop(chat, toolbox, listener, live_input, idle_plans)
        with closing(BackgroundLoop()) as loop:
            return loop.run(steps.run(options, max_steps))

    def stream_completion(self, text: str, **options: Unpack[ReplyOptions]) -> Stream:
        """Start continuing raw text, with no chat template."""
        return self._start(Stream, arguments.to_raw_prompt(text), options)

    def complete(self, text: str, **options: Unpack[ReplyOptions]) -> Reply:
        """Return the whole continuation of raw text, or raise an `EdgespecError`."""
        return _finish(self.stream_completion(text, **options))

    def close(self) -> None:
        """Disconnect, free the draft model, and end the embedded verifier."""
        self._end_live_loops()
        self._device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Device:
        return Device(self._settings)


class AsyncClient(_BaseClient):
    """A `Client` for asyncio. It loads and connects in `async with`, or in `connect`."""

    _opening: Future[Device] | None = None

    async def connect(self) -> Self:
        """Load the models and connect, unless that is done. Raises as making a `Client` does.

        If the verifier has gone for good, or serves another model now, this starts over.
        """
        if self._opened and self._opened.session.is_lost:
            self._opened = None
            await self.close()
        # All callers share one attempt, and only once that has failed does anyone start another.
        if (opening := self._opening) is None or (opening.done() and opening.exception()):
            opening = self._opening = in_thread(partial(Device, self._settings), "loader")
        device = await asyncio.wrap_future(opening)
        if self._opening is not opening:
            raise LinkError("The client was closed while it connected.")
        self._opened = device
        return self

    def stream(self, chat: Chat, **options: Unpack[ReplyOptions]) -> AsyncStream:
        """Start a reply to a chat. A bad message or option raises `RequestError`."""
        return self._start(AsyncStream, arguments.parse_chat(chat), options)

    async def chat(self, chat: Chat, **options: Unpack[ReplyOptions]) -> Reply:
        """Return the whole reply to a chat, or raise an `EdgespecError`."""
        return await _finish_async(self.stream(chat, **options))

    async def parse(self, chat: Chat, kind: type[T], **options: Unpack[ReplyOptions]) -> T:
        """Return the reply as an instance of `kind`, or raise an error such as `ParseError`."""
        output = _ask_for(kind, options)
        return output.read(await self.chat(chat, **options))

    async def act(
        self,
        chat: Chat,
        toolbox: Toolbox,
        *,
        max_steps: int = DEFAULT_MAX_STEPS,
        listener: Listener | None = None,
        live_input: LiveInput | None = None,
        idle_plans: bool = False,
        **options: Unpack[ReplyOptions],
    ) -> Transcript:
        """Reply and run tools until the model answers, as `Client.act` does."""
        steps = self._make_loop(chat, toolbox, listener, live_input, idle_plans)
        return await steps.run(options, max_steps)

    def stream_completion(self, text: str, **options: Unpack[ReplyOptions]) -> AsyncStream:
        """Start continuing raw text, with no chat template."""
        return self._start(AsyncStream, arguments.to_raw_prompt(text), options)

    async def complete(self, text: str, **options: Unpack[ReplyOptions]) -> Reply:
        """Return the whole continuation of raw text, or raise an `EdgespecError`."""
        return await _finish_async(self.stream_completion(text, **options))

    async def close(self) -> None:
        """Disconnect, free the draft model, and end the embedded verifier."""
        self._end_live_loops()
        opening, self._opening = self._opening, None
        if opening:  # one that is still loading is closed once it has loaded
            await asyncio.to_thread(opening.add_done_callback, _close_if_opened)

    async def __aenter__(self) -> Self:
        try:
            return await self.connect()
        except asyncio.CancelledError:
            await self.close()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _ask_for(kind: type[T], options: ReplyOptions) -> "TypedOutput[T]":
    """Put the type's schema among the options."""
    from edgespec._api.typed_output import TypedOutput

    if options.get("json_schema") is not None or options.get("tools"):
        raise RequestError("parse takes its schema from the type. Leave json_schema and tools out.")
    output = TypedOutput[T](kind)
    options["json_schema"] = output.schema
    return output


def _finish(stream: Stream) -> Reply:
    for _ in stream:
        pass
    return stream.reply


async def _finish_async(stream: AsyncStream) -> Reply:
    async for _ in stream:
        pass
    return stream.reply


def _close_if_opened(opening: Future[Device]) -> None:
    if not opening.exception():
        opening.result().close()
