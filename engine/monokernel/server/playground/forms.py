"""Reads what the page's forms send, and says what is wrong with it in the forms' own words."""

import re
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import Response
from pydantic import Field, model_validator

from ...errors import RequestError
from ..api.core.body import read_body
from ..api.core.encoding import JsonResponse
from ..api.core.errors import ApiError, as_api_error, unsupported
from ..api.core.fields import Options
from .events import failure

MOST_SEED = 10**15 - 1  # JavaScript's numbers hold any of 15 digits exactly.
MOST_TOKENS = 100_000_000

_FLAG = re.compile(r"--(weights|context|gpus|kv)\b(?: (fp8|int4|\d+)\b)?")
_FIELDS = {"weights": "Weights", "context": "Context", "gpus": "GPUs", "kv": "the KV cache"}


class Form(Options):
    """The API takes an unknown option for a hint. Here it would give the answer to another question."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise unsupported(key[:80], "this form has no such field")
        return value


F = TypeVar("F", bound=Form)


def number(label: str, default: float | None, low: float, high: float, *, whole: bool = False) -> Any:
    wanted = f"a {'whole ' * whole}number from {low:,} to {high:,}"
    return Field(default, ge=low, le=high, title=label, description=wanted)


def text(label: str, most: int, default: Any = ...) -> Any:
    return Field(default, max_length=most, title=label, description=f"text of up to {most:,} characters")


async def read_form(request: Request, form: type[F]) -> F:
    # Another site's form can post text here without asking first, but not JSON.
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise RequestError("Send the body as application/json.")
    try:
        return await read_body(request, form)
    except ApiError as error:
        field = form.model_fields.get(error.param or "")
        if field is None or not field.description:
            raise
        raise RequestError(f"{field.title}: enter {field.description}.") from None


def refusal(error: Exception, form: type[Form]) -> Response:
    """The engine names an option as a program would, and the page by its label."""
    event, cause = failure(error), as_api_error(error)
    field = form.model_fields.get(cause.param or "")
    if field and field.title and event["message"].startswith(f"{cause.param} is "):
        event["message"] = field.title + event["message"].removeprefix(cause.param)
    return JsonResponse(event, cause.status_code, cause.headers)


def without_flags(advice: str) -> str:
    """Advice that was written for the command line, with the Estimate form's fields in place of its flags."""

    def field(flag: re.Match[str]) -> str:
        joined = "and " if _FLAG.search(advice[max(0, flag.start() - 20) : flag.start()].rpartition(")")[2]) else ""
        return f"{joined}{_FIELDS[flag[1]]} set to {flag[2]}" if flag[2] else _FIELDS[flag[1]]

    return _FLAG.sub(field, advice)
