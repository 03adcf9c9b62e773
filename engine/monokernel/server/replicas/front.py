"""The one address before the replicas: its routes, and its life from starting Ray to stopping it."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from ...errors import MonokernelError
from ...options import Progress
from ..api.core.errors import ApiError
from ..app import guarded_app
from ..listener import listen, url
from ..run import DrainingServer, freeze_garbage_collector, prepare_process
from ..settings import ServerError, ServerSettings
from .cluster import Handle, Placement, deployed
from .pool import Pool
from .relay import Relay

if TYPE_CHECKING:
    from ...runtime.engine import Engine

_log = logging.getLogger(__name__)

_START_SECONDS = 30  # That a stop waits for Ray's start to end, so as to undo it.


def serve_replicas(settings: ServerSettings, load: "Callable[[Progress], Engine]", placement: Placement) -> None:
    """As `serve`, but `load` is pickled, and called in each replica's process."""
    prepare_process()
    with listen(settings.host, settings.port) as listener, ThreadPoolExecutor(1, "ray") as ray_thread:
        pool, cluster = Pool(url(listener)), ExitStack()
        _log.info("Listening on %s", url(listener))
        name = f"monokernel-{socket.gethostname()}-{listener.getsockname()[1]}"
        starting = ray_thread.submit(cluster.enter_context, deployed(placement, name, load, settings.aliases))
        try:
            DrainingServer(settings, pool, front_app(settings, pool, starting)).run([listener])
        finally:
            if wait([starting], _START_SECONDS).not_done:
                sys.stderr.flush()
                os._exit(0)
            ray_thread.submit(cluster.close).result()
    if pool.error is not None:
        raise pool.error


def front_app(settings: ServerSettings, pool: Pool, starting: Future[list[Handle]]) -> FastAPI:
    async def watch() -> None:
        try:
            handles = await asyncio.wrap_future(starting)
            freeze_garbage_collector()
            await pool.watch(handles)
        except MonokernelError as error:
            pool.error = error
        except Exception as error:
            pool.error = ServerError(f"Ray Serve did not start: {error}")

    @asynccontextmanager
    async def watching(app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(watch())
        yield
        task.cancel()

    async def metrics(request: Request) -> Response:
        return Response(await pool.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def no_playground(request: Request) -> Response:
        return ApiError(404, "With --replicas there is no playground. The API is at /v1.").response()

    app = guarded_app(settings, pool)
    app.router.lifespan_context = watching
    app.add_route("/metrics", metrics)
    app.add_route("/", no_playground)
    app.mount("", Relay(pool))
    return app
