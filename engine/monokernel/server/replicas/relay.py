"""Passes a request to a replica and its reply back, and ends that reply in the protocol's terms if the replica dies."""

import asyncio
import json
import logging
import re
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from ..api import error_response
from ..api.anthropic.messages import error_body
from ..api.core.errors import ApiError, UnavailableError
from ..api.core.generation import CUT_SHORT
from ..api.core.reply import CLIENT_LEFT
from ..api.core.sse import EventStream, frame, on_disconnect
from ..api.core.workers import off_loop
from ..api.openai.choices import DONE
from .affinity import read_clues
from .pool import Pool, Replica

_log = logging.getLogger(__name__)

_DIED = "The replica that had this request died. Send the request again."
_EVENTS = EventStream.media_type.encode()
_SCOPE = ("type", "method", "path", "query_string")
_SECRETS = (b"authorization", b"x-api-key", b"cookie")
_SEQUENCE_NUMBER = re.compile(rb'^data: \{"type":"[^"]+","sequence_number":(\d+)', re.MULTILINE)


class _Reply:
    """Sends only whole events, so that an error can follow whatever has been sent."""

    def __init__(self, send: Send) -> None:
        self.started = self.streams = self.ended = False
        self.opening = self.latest = b""  # The first and the last events sent.
        self._send, self._held = send, bytearray()

    async def pass_on(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.streams = dict(message["headers"]).get(b"content-type", b"").startswith(_EVENTS)
            await self._send(message)
            self.started = True
            return
        self._held += message.get("body", b"")
        more = message.get("more_body", False)
        if not (more and self.streams) or self._held.endswith(b"\n\n"):
            data, self._held = bytes(self._held), bytearray()
            await self.write(data, more)
            if data.startswith(b"event: "):
                self.opening, self.latest = self.opening or data, data

    async def write(self, data: bytes, more: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self.ended = not more


def _failed_response(error: ApiError, reply: _Reply) -> bytes:
    """The response as its first event gave it, and the next number in the sequence."""
    response = json.loads(reply.opening.split(b"\n")[1].removeprefix(b"data: "))["response"] if reply.opening else {}
    response |= {"status": "failed", "error": {"code": "server_error", "message": error.detail}}
    number = 1 + max(map(int, _SEQUENCE_NUMBER.findall(reply.latest)), default=-1)
    return frame({"type": "response.failed", "sequence_number": number, "response": response}, "response.failed")


# The routes that generate, and the last event of each one's failed stream.
_LAST_EVENTS: dict[str, Callable[[ApiError, _Reply], bytes]] = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions"), lambda error, reply: frame(error.body()) + DONE),
    "/v1/responses": _failed_response,
    "/v1/messages": lambda error, reply: frame(error_body(error), "error"),
    "/infill": lambda error, reply: frame(error.body()),
}


class Relay:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply, path = Request(scope, receive), _Reply(send), scope["path"]
        try:
            body = await request.body()
            clues = await off_loop(lambda: read_clues(path, body), len(body))
            await self._exchange(self._pool.choose(clues, path in _LAST_EVENTS), request, body, reply)
        except ClientDisconnect:
            self._count(path, CLIENT_LEFT, "The client left.")
        except ApiError as error:
            self._count(path, error.status_code, error.detail)
            if not reply.started:
                await error_response(error, request)(scope, receive, send)
            elif reply.streams:
                await reply.write(_LAST_EVENTS[path](error, reply))
            # A body that is half sent stays unfinished, and uvicorn closes its connection.

    def _count(self, path: str, status: int, cause: str) -> None:
        if path in _LAST_EVENTS:  # A client may make up any number of others.
            self._pool.totals.front.counted(path, status)
            _log.info("%s %d %.300r", path, status, cause)

    async def _exchange(self, replica: Replica, request: Request, body: bytes, reply: _Reply) -> None:
        scope = {key: request.scope[key] for key in _SCOPE}
        scope["headers"] = [header for header in request.scope["headers"] if header[0] not in _SECRETS]
        batches = replica.handle.options(stream=True).answer.remote(scope, body)
        left = asyncio.Event()

        async def pass_on() -> None:
            try:
                async for messages in batches:
                    for message in messages:
                        await reply.pass_on(message)
            except Exception as error:
                _log.warning("Ray lost a request to replica %d: %s", replica.index, type(error).__name__)

        def leave() -> None:
            left.set()
            passing.cancel()

        passing = asyncio.create_task(pass_on())
        replica.requests.add(passing)
        try:
            with on_disconnect(request.receive, leave):
                await asyncio.wait([passing])
        finally:
            replica.requests.remove(passing)
            passing.cancel()
            if not reply.ended:
                batches.cancel()
        if not (reply.ended or left.is_set()):
            raise UnavailableError(CUT_SHORT if self._pool.closed else _DIED)
