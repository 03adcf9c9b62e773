"""The server's life: listen, load in the background, serve, drain."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI

from ..options import Progress
from ..runtime.internals import warm_up_text
from .app import create_app
from .listener import listen, url
from .settings import ServerSettings
from .state import EngineState, Service

if TYPE_CHECKING:
    from ..runtime.engine import Engine

_log = logging.getLogger(__name__)

_LINGER_SECONDS = 1.0  # After a fatal error, so that pollers of /health and the page learn of it.
_LAST_WORDS_SECONDS = 2  # After the time to drain, for telling the remaining clients that their answer was cut.
# While a thread works on a large request, the event loop waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.001
_KEEP_ALIVE_SECONDS = 75  # Above clients' and proxies' own idle limits, so that we never close as they send.


def serve(settings: ServerSettings, load: "Callable[[Progress], Engine]") -> None:
    """Serve until SIGTERM or SIGINT. A failed load or a lost device is raised, once the clients have been told."""
    prepare_process()
    state = EngineState()
    with listen(settings.host, settings.port) as listener:
        server = Server(settings, state)
        address = url(listener)
        _log.info("Listening on %s", address)
        # Started after the app is built: two threads that import the same large packages can trip each other.
        loader = threading.Thread(target=_load, args=(state, load, settings, address), name="load", daemon=True)
        loader.start()
        server.run([listener])
    if state.error is not None:
        raise state.error
    if state.engine is None:  # A download or a compile can't be interrupted, and a normal exit would wait or crash.
        sys.stderr.flush()
        os._exit(0)


class DrainingServer(uvicorn.Server):
    def __init__(self, settings: ServerSettings, service: Service, app: FastAPI) -> None:
        patience = settings.drain_seconds + 1 + _LAST_WORDS_SECONDS
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            loop="asyncio",  # uvicorn would take uvloop and httptools wherever they are installed, as with Ray.
            http="h11",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=None if math.isinf(patience) else int(patience),
        )
        super().__init__(config)
        self._service = service
        self._drain_seconds = settings.drain_seconds
        self._failed_at: float | None = None
        self._drain_until = float("inf")

    async def on_tick(self, counter: int) -> bool:
        if self._service.error is not None:
            self._failed_at = self._failed_at or time.monotonic()
            self.should_exit |= time.monotonic() - self._failed_at > _LINGER_SECONDS
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again after draining, and a clean stop would not exit with 0."""
        if self.should_exit and sig == signal.SIGINT:
            self._drain_until = 0.0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Stopping; answers in progress have %g seconds to finish", self._drain_seconds)
        self._drain_until = min(self._drain_until, time.monotonic() + self._drain_seconds)
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done() and time.monotonic() < self._drain_until:
            await asyncio.wait([draining], timeout=0.1)
            self._close_watchers()
        await self._service.close()
        await draining

    def _close_watchers(self) -> None:
        """An open page holds GET streams that never end. They carry no answer, so don't wait for them."""
        for connection in list(self.server_state.connections):
            if (getattr(connection, "scope", None) or {}).get("method") == "GET":
                connection.transport.close()


class Server(DrainingServer):
    """Of one engine."""

    def __init__(self, settings: ServerSettings, state: EngineState) -> None:
        super().__init__(settings, state, create_app(settings, state))


def load_and_settle(load: "Callable[[Progress], Engine]", progress: Progress) -> "Engine":
    engine = load(progress)
    warm_up_text(engine)
    freeze_garbage_collector()
    return engine


def freeze_garbage_collector() -> None:
    """A full collection walks all that torch, Gradio or Ray imported, and would stall every stream for 100 ms."""
    gc.collect()
    gc.freeze()


def _load(state: EngineState, load: "Callable[[Progress], Engine]", settings: ServerSettings, address: str) -> None:
    state.load(partial(load_and_settle, load))
    if state.engine is not None:
        info = state.engine.info
        playground = "" if settings.ui is None else f"playground at {address}, "
        _log.info("Ready: %s on %s (%s); %sAPI at %s/v1", info.model, info.backend, info.device, playground, address)


def prepare_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    package = logging.getLogger("monokernel")
    if not package.hasHandlers():  # The caller may have set logging up.
        package.addHandler(logging.StreamHandler())
        package.setLevel(logging.INFO)
