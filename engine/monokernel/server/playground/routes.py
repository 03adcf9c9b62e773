"""The page's own routes. They are private to it, and may change with it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from ...bench.race.results import Race
from ...bench.race.timeline import bandwidth_limit
from ...bench.race.track import Track
from ...runtime.info import Info
from ...runtime.internals import loaded_model
from ..api.core.encoding import to_json
from ..api.core.errors import UnavailableError
from . import chat, profiling, racing, solving
from .events import Event
from .forms import F, Form, read_form, refusal, text
from .renderer import MOST_CHARACTERS, Renderer
from .settings import UiSettings

if TYPE_CHECKING:
    from ...runtime.engine import Engine
    from ..state import EngineState


class RenderForm(Form):
    text: str = text("Text", MOST_CHARACTERS)


def add_routes(app: FastAPI, state: EngineState, settings: UiSettings) -> None:
    router = APIRouter(prefix="/playground", include_in_schema=False)
    renderer, solver = Renderer(), solving.Solver()
    estimator = ThreadPoolExecutor(1, "estimate")  # Its own, so that estimates never fill the pool of the completions.

    def fixed(path: str, value: object) -> None:
        content = to_json(value)

        @router.get(path)
        async def send() -> Response:
            return Response(content, media_type="application/json")

    fixed("/suggestions", [asdict(suggestion) for suggestion in settings.suggestions])
    fixed("/recording", racing.outcome(Race.read(settings.recording)) if settings.recording.is_file() else None)
    fixed("/solve", solving.offer(settings.tasks, settings.solve_recording))

    def engine() -> Engine:
        if state.engine is None:
            raise UnavailableError(str(state.error or "The model is still loading."))
        return state.engine

    @cache
    def track() -> Track:
        return Track(engine(), settings.model, settings.lanes)

    @router.get("/status")
    async def status() -> Event:
        if error := state.error or (state.engine and state.engine.failure):
            return {"state": "failed", "message": str(error)}
        if state.engine is None:
            return {"state": "loading", "progress": state.progress}
        return {"state": "ready", **_describe(state.engine), "race": racing.lineup(track())}

    @router.post("/chat")
    async def answer(request: Request) -> Response:
        return await _respond(request, chat.ChatForm, lambda form: chat.answer(engine(), form))

    @router.post("/solve")
    async def solve(request: Request) -> Response:
        return await _respond(request, solving.SolveForm, lambda form: solver.start(engine(), form))

    @router.post("/race")
    async def race(request: Request) -> Response:
        return await _respond(request, racing.RaceForm, lambda form: racing.start(track(), form))

    @router.post("/profile")
    async def profile(request: Request) -> Response:
        return await _respond(request, profiling.ProfileForm, lambda form: profiling.profile(engine(), form))

    @router.get("/estimate")
    async def estimate_choices() -> Event:
        choices: Event = (await _estimating()).choices()
        return choices

    @router.post("/estimate")
    async def estimate(request: Request) -> Response:
        estimating = await _estimating()

        async def figures(form: Form) -> Response:
            return await asyncio.wrap_future(estimator.submit(estimating.answer, form, engine))

        return await _respond(request, estimating.EstimateForm, figures)

    @router.post("/render")
    async def render(request: Request) -> Response:
        async def blocks(form: RenderForm) -> Response:
            return Response(await renderer.render(form.text), media_type="application/json")

        return await _respond(request, RenderForm, blocks)

    app.include_router(router)


async def _estimating() -> ModuleType:
    """Imported late and off the event loop, because reading the shapes imports torch."""
    return await asyncio.to_thread(import_module, ".estimating", __package__)


def _describe(engine: Engine) -> Event:
    info, codec = engine.info, loaded_model(engine).codec
    return {
        "model": info.model,
        "backend": info.backend,
        "device": info.device,
        "weights": info.weights,
        "kv": info.kv,
        "context": info.context,
        "note": info.note,
        "speculation": info.speculation,
        "one_pass": info.one_pass,
        "drafter": info.drafter is not None,  # Its name may be a folder of the server's.
        "why_no_speculation": None if info.speculation else _why_no_speculation(info),
        "max_batch": info.max_batch,
        "defaults": asdict(info.defaults),
        "bandwidth_limit": bandwidth_limit(engine),
        "can_think": bool(codec and "enable_thinking" in codec.template_variables),
    }


def _why_no_speculation(info: Info) -> str:
    if info.backend in ("compiled", "transformers"):
        return f"The {info.backend} backend does not speculate."
    if info.note and "speculation" in info.note.lower():
        return info.note
    return "The server was started with speculation off."


async def _respond(request: Request, form: type[F], handle: Callable[[F], Awaitable[Response]]) -> Response:
    try:
        return await handle(await read_form(request, form))
    except ClientDisconnect:
        return Response(status_code=400)
    except Exception as error:
        return refusal(error, form)
