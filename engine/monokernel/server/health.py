"""The one route that needs no key, so it tells a stranger nothing of the model or the machine."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from .state import Service

PATH = "/health"


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.api_route(PATH, methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        if service.error is not None:
            return JSONResponse({"status": "failed"}, 503)
        if not service.loaded:
            return JSONResponse({"status": "loading"}, 503)
        return JSONResponse({"status": "ok"})

    return routes
