"""What runs in a replica's process: an engine and the API's routes, with no port."""

import asyncio
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI
from starlette.types import Message, Scope

from ...options import Progress
from ...runtime.internals import places
from .. import api
from ..run import load_and_settle, prepare_process
from ..state import EngineState
from .affinity import id_tag
from .confinement import bind_replica_to_loopback

if TYPE_CHECKING:
    from ...runtime.engine import Engine

REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class Report:
    process: str  # A replacement has another.
    taken: float  # By that process's clock.
    metrics: bytes
    stage: str  # Of the load.
    error: str | None
    engine: str | None = None  # In words, while it takes requests.
    max_batch: int = 0
    places: int = 0  # In its batch and its queue.


class Worker:
    def __init__(self, load: "Callable[[Progress], Engine]", aliases: Sequence[str], index: int) -> None:
        bind_replica_to_loopback()
        prepare_process()
        self._process, self._state, self._app = uuid.uuid4().hex, EngineState(), FastAPI(openapi_url=None)
        self._metrics = api.mount(self._app, self._state.ready, aliases, id_tag(index))
        self._loader = threading.Thread(target=self._state.load, args=(partial(load_and_settle, load),), daemon=True)
        self._answering: set[asyncio.Task[None]] = set()

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if self._state.error is not None:
            raise RuntimeError(str(self._state.error))

    async def report(self) -> Report:
        state = self._state
        error = None if state.error is None else str(state.error) or repr(state.error)
        engine = state.engine if error is None else None
        metrics = self._metrics.render(engine)
        report = partial(Report, self._process, time.monotonic(), metrics, state.progress[0], error)
        if engine is None:
            return report()
        info = engine.info
        return report(f"{info.model} on {info.backend} ({info.device})", info.max_batch, places(engine))

    async def reports(self) -> AsyncIterator[Report]:
        """Ends only with the process. The load begins here, so that the front hears of its failure before Serve."""
        if self._loader.ident is None:
            self._loader.start()
        while True:
            yield await self.report()
            await asyncio.sleep(REPORT_SECONDS)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The ASGI messages of the reply, as many at a time as there are. A cancel reaches the app as a disconnect."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        self._answering.add(task)
        task.add_done_callback(self._answering.remove)
        task.add_done_callback(lambda _: sent.put_nowait({}))
        try:
            while first := await sent.get():
                messages = [first, *(sent.get_nowait() for _ in range(sent.qsize()))]
                yield list(filter(None, messages))
                if not messages[-1]:
                    return
        finally:
            received.put_nowait({"type": "http.disconnect"})
