"""The routes under /v1, and /metrics."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response

from .errors import ApiError, as_api_error

if TYPE_CHECKING:
    from ..engine import Engine


def mount(app: FastAPI, ready: "Callable[[], Engine]") -> None:
    app.add_exception_handler(ApiError, _error_response)


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
