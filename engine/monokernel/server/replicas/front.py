"""The one address before the replicas: its routes, and its life from starting Ray to stopping it."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from ...errors import MonokernelError
from ...options import Progress
from ..api.core.errors import ApiError
from ..app import guarded_app
from ..listener import listen, url
from ..run import DrainingServer, freeze_garbage_collector, prepare_process
from ..settings import ServerError, ServerSettings
from .cluster import Placement, deployed, node_is_alive
from .pool import Pool
from .relay import Relay

if TYPE_CHECKING:
    from ...runtime.engine import Engine

_log = logging.getLogger(__name__)

T = TypeVar("T")

_NODE_CHECK_SECONDS = 2
_STOP_SECONDS = 60  # For Ray to finish starting, if it has not, and to stop.


def serve_replicas(settings: ServerSettings, load: "Callable[[Progress], Engine]", placement: Placement) -> None:
    """As `serve`, but `load` is pickled, and called in each replica's process."""
    prepare_process()
    with listen(settings.host, settings.port) as listener, ThreadPoolExecutor(1, "ray") as ray_thread:
        pool, cluster = Pool(url(listener)), ExitStack()
        _log.info("Listening on %s", url(listener))
        name = f"monokernel-{socket.gethostname()}-{listener.getsockname()[1]}"

        async def in_ray_thread(call: Callable[[], T]) -> T:
            return await asyncio.wrap_future(ray_thread.submit(call))

        async def watch_node() -> None:
            while await in_ray_thread(node_is_alive):
                await asyncio.sleep(_NODE_CHECK_SECONDS)
            raise ServerError("Ray has died on this machine; its logs have the cause.")

        async def run() -> None:
            deployment = deployed(placement, name, load, settings.aliases)
            handles = await in_ray_thread(lambda: cluster.enter_context(deployment))
            freeze_garbage_collector()
            await asyncio.gather(pool.watch(handles), watch_node())

        try:
            DrainingServer(settings, pool, front_app(settings, pool, run)).run([listener])
        finally:
            stopping = ray_thread.submit(cluster.close)
            if wait([stopping], _STOP_SECONDS).not_done:  # A normal exit would wait for that thread.
                _log.error("Ray did not stop in time, and may have left replicas running. %s", pool.error or "")
                os._exit(1)
    if pool.error is not None:
        raise pool.error
    stopping.result()


def front_app(settings: ServerSettings, pool: Pool, run: Callable[[], Awaitable[None]]) -> FastAPI:
    """`run` fills the pool and watches it, for as long as the app lives. Its failure is the pool's."""

    async def watch() -> None:
        try:
            await run()
        except MonokernelError as error:
            pool.error = error
        except Exception as error:
            pool.error = ServerError(f"Ray failed: {error}")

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
