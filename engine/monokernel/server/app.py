"""Puts the routes together."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from . import api, health
from .api.core.notes import IGNORED_HEADER, NOTES_HEADER
from .guard import Guard
from .settings import ServerSettings
from .state import EngineState, Service


def create_app(settings: ServerSettings, state: EngineState) -> FastAPI:
    app = guarded_app(settings, state)
    api.mount(app, state.ready, settings.aliases)
    if settings.ui is not None:
        from . import playground

        playground.mount(app, state, settings.ui)  # Last, since Gradio takes every path that is left.
    return app


def guarded_app(settings: ServerSettings, service: Service) -> FastAPI:
    """With /health as its only route."""
    app = FastAPI(openapi_url=None)  # The generated docs pages would load scripts from another site.
    app.add_middleware(Guard, settings=settings)
    if settings.origins:  # Outside the guard: a preflight has no key, and a page should be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[IGNORED_HEADER, NOTES_HEADER, "Retry-After"],
        )
    app.include_router(health.router(service))
    return app
