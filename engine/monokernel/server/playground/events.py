"""The page's events, and their way to it."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from ...errors import ContextLengthError
from ..api.core.errors import as_api_error
from ..api.core.sse import EventStream, frame

Event = dict[str, Any]


def failure(error: Exception) -> Event:
    return {"type": "error", "message": str(as_api_error(error)), "context_full": isinstance(error, ContextLengthError)}


def event_stream(events: AsyncGenerator[Event, None], stop: Callable[[], object] = lambda: None) -> EventStream:
    """Reads `events` from now on. When the reader leaves they are cancelled, and `stop` is called."""
    frames: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def pump() -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    frames.put_nowait(frame(event))
        except Exception as error:
            frames.put_nowait(frame(failure(error)))

    async def drain() -> AsyncGenerator[bytes, None]:
        while data := await frames.get():
            yield data

    def leave() -> None:
        stop()
        if not pumping.cancelling():  # A second cancel would cut short the clean-up that the first began.
            pumping.cancel()

    pumping = asyncio.create_task(pump())
    pumping.add_done_callback(lambda _: frames.put_nowait(None))
    response = EventStream(drain(), leave)
    response.background = None  # FastAPI's routes read it.
    return response
