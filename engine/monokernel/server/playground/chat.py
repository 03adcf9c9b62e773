"""One answer, as the page's events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, cast

from fastapi.responses import Response
from pydantic import Field

from ...bench.race.timeline import FRAME_SECONDS, Chunk, bandwidth_limit
from ...errors import MonokernelError
from ...request import Delta, Request
from ...runtime.internals import loaded_model
from ...runtime.stream import Stream
from ...text.answer import Answer
from ..api.core.fields import Items
from ..api.core.limits import MESSAGES
from ..api.core.workers import off_loop
from .events import Event, event_stream
from .forms import MOST_SEED, MOST_TOKENS, Form, number

if TYPE_CHECKING:
    from ...runtime.engine import Engine

_QUEUE_POLL_SECONDS = 0.15
_SETTLE_SECONDS = 0.25  # For the page to format an answer's end.
_TASKS: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.


class Message(Form):
    role: Literal["system", "user", "assistant"]
    content: str


class ChatForm(Form):
    messages: Items[Message] = Field(max_length=MESSAGES)
    max_tokens: int | None = number("Max tokens", None, 1, MOST_TOKENS, whole=True)
    temperature: float | None = number("Temperature", None, 0, 100)
    top_k: int | None = number("Top-k", None, 0, MOST_TOKENS, whole=True)
    top_p: float | None = number("Top-p", None, 0, 1)
    min_p: float | None = number("Min-p", None, 0, 1)
    repetition_penalty: float | None = number("Repetition penalty", None, 0.01, 100)
    presence_penalty: float = number("Presence penalty", 0.0, -2, 2)
    frequency_penalty: float = number("Frequency penalty", 0.0, -2, 2)
    seed: int | None = number("Seed", None, 0, MOST_SEED, whole=True)
    thinking: bool | None = None
    speculate: bool = True
    prefix_cache: bool = True
    prediction: str | None = None

    def request(self) -> Request:
        options = self.model_dump(exclude={"thinking"})
        template_options = {} if self.thinking is None else {"enable_thinking": self.thinking}
        return Request(options.pop("messages"), template_options=template_options, **options)


async def answer(engine: Engine, form: ChatForm) -> Response:
    def submit() -> tuple[Request, bool, Answer | None, Stream]:
        request = form.request()
        return request, *_shape(engine, request), engine.stream(request)

    size = sum(len(message.content) for message in form.messages) + len(form.prediction or "")
    request, begins_thinking, transcript, stream = await off_loop(submit, size)
    return event_stream(_events(engine, request, stream, begins_thinking, transcript), stream.cancel)


def _shape(engine: Engine, request: Request) -> tuple[bool, Answer | None]:
    """Whether the prompt opens the reasoning; and, where text is not its tokens' bytes, a second writer of it."""
    codec = loaded_model(engine).codec
    if codec and codec.dialect.channels:
        transcript = codec.answer(request, frozenset())
        transcript.begin(engine.encode(request))
        return False, transcript
    return bool(codec and codec.dialect.think_tags and codec.thinking(engine.encode(request)) == "begun"), None


async def _events(
    engine: Engine, request: Request, stream: Stream, begins_thinking: bool, transcript: Answer | None
) -> AsyncGenerator[Event, None]:
    speculated = request.speculate and engine.info.speculation
    yield {
        "type": "accepted",
        "model": engine.info.model,
        "backend": engine.info.backend,
        "device": engine.info.device,
        "bandwidth_limit": bandwidth_limit(engine),
        "prompt_tokens": stream.prompt_tokens,
        "begins_thinking": begins_thinking,
        "speculated": speculated,
        "one_pass": engine.info.one_pass,
    }

    deltas = stream.every(FRAME_SECONDS)
    first = asyncio.ensure_future(anext(deltas))
    try:
        while not (await asyncio.wait([first], timeout=_QUEUE_POLL_SECONDS))[0]:
            if stream.started:
                yield {"type": "reading", "prefilled": stream.prefilled}
            else:
                yield {"type": "queued", "waiting": engine.waiting}
    finally:
        first.cancel()

    yield _tokens(engine, delta := first.result(), speculated, transcript)
    async for delta in deltas:
        yield _tokens(engine, delta, speculated, transcript)
    if delta.result:
        task = asyncio.create_task(_read_ahead_later(engine, request, delta.result.content))
        _TASKS.add(task)
        task.add_done_callback(_TASKS.discard)


async def _read_ahead_later(engine: Engine, request: Request, answer: str) -> None:
    """A task, since a stopping loop cancels those before it shuts its threads down, but still runs its timers."""
    await asyncio.sleep(_SETTLE_SECONDS)
    await asyncio.to_thread(_read_ahead, engine, request, answer)


def _read_ahead(engine: Engine, request: Request, answer: str) -> None:
    """The tokenizer remembers messages, so the next turn need not wait for it to read this answer."""
    later = [{"role": "assistant", "content": answer}, {"role": "user", "content": "?"}]
    with suppress(MonokernelError):  # The next turn reports it, if there is one.
        engine.encode(replace(request, prompt=[*cast(list[dict[str, str]], request.prompt), *later]))


def _tokens(engine: Engine, delta: Delta, speculated: bool, transcript: Answer | None) -> Event:
    event: Event = {"type": "tokens", **vars(Chunk.of(engine, delta))}
    if transcript:  # A replay, and the marks on drafts, need each token's share of the text.
        event["sizes"] = [len(transcript.push([token])[0].encode()) for token in delta.token_ids]
    if speculated:
        event["drafted"] = list(map(int, delta.drafted))
    if result := delta.result:
        full = result.prompt_tokens + len(result.token_ids) >= engine.info.context
        event["result"] = {
            "finish_reason": "context" if result.finish_reason == "length" and full else result.finish_reason,
            "cached_tokens": result.cached_tokens,
            "first_token_ms": result.first_token_ms,
            "tokens_per_second": result.tokens_per_second,
            "bandwidth_share": result.bandwidth_share,
            "accepted_prediction_tokens": result.accepted_prediction_tokens,
            "rejected_prediction_tokens": result.rejected_prediction_tokens,
        }
    return event
