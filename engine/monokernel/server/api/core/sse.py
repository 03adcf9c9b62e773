"""The one writer of server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .encoding import json_pieces

HEARTBEAT_SECONDS = 15.0
COMMENT = b": waiting\n\n"  # Every reader of server-sent events must skip it.
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # Without the second, nginx holds events back.


def frame_pieces(value: object, name: str | None = None) -> Iterator[bytes]:
    yield b"event: %b\ndata: " % name.encode() if name else b"data: "
    yield from json_pieces(value)
    yield b"\n\n"


def frame(value: object, name: str | None = None) -> bytes:
    return b"".join(frame_pieces(value, name))


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[bytes, None],
        stop: Callable[[], object],
        headers: Mapping[str, str] | None = None,
        heartbeat: bytes = COMMENT,
    ) -> None:
        """`stop` must make `frames` end soon. It is called when the client leaves, and again at the end.

        `heartbeat` is sent through a silence, such as a queue or a prefill, lest a client or a proxy give up.
        """
        self.status_code = 200
        self.init_headers({**_HEADERS, **(headers or {})})
        self._frames, self._stop, self._heartbeat = frames, stop, heartbeat
        self._between_frames = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if self._between_frames:
                    await write(self._heartbeat)

        beating = asyncio.create_task(beat())
        try:
            with on_disconnect(receive, self._stop):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                async with aclosing(self._frames):
                    async for data in self._frames:
                        self._between_frames = False
                        await write(data)
                        self._between_frames = data.endswith(b"\n\n")  # A long event comes in pieces.
        finally:  # Not in the generator: one that is dropped before its first step never runs its `finally`.
            beating.cancel()
            self._stop()
        await write(b"", more=False)


@contextmanager
def on_disconnect(receive: Receive, action: Callable[[], object]) -> Iterator[None]:
    """Starlette's own responses notice a disconnect only while they stream, and some only when a write fails."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        action()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
