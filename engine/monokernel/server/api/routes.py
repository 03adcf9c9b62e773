"""Which path goes to which protocol."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from .anthropic import messages
from .anthropic import options as anthropic
from .core.encoding import JsonResponse
from .core.errors import ApiError, UnavailableError
from .core.metrics import Metrics
from .endpoints import Endpoint, Endpoints, error_response
from .llama_cpp import infill, tokens
from .models import Models
from .openai import chat, completions
from .openai.responses import options as responses
from .openai.responses import reply as response_reply
from .openai.responses.store import Store, not_stored

if TYPE_CHECKING:
    from ... import Engine

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
# What a client asks for when its base URL lacks /v1.
_MISTAKES = ("/chat/completions", "/completions", "/responses", "/messages", "/models")


def mount(app: FastAPI, ready: "Callable[[], Engine]", aliases: Sequence[str] = (), id_tag: str = "") -> Metrics:
    """`ready` returns the engine, or raises UnavailableError. `id_tag` goes into the ids of stored responses."""
    models, metrics, store = Models(aliases), Metrics(), Store(id_tag)
    posts = _posts(Endpoints(ready, models, metrics), store)
    gets = _gets(ready, models, metrics, store)
    for method, table in (("POST", posts), ("GET", gets)):
        for path, endpoint in table.items():
            app.add_route(path, endpoint, [method])

    async def delete_response(request: Request) -> Response:
        if not store.delete(name := request.path_params["id"]):
            raise not_stored(name, 404)
        return JsonResponse({"id": name, "object": "response", "deleted": True})

    async def no_such_route(request: Request) -> Response:
        """Without this, the playground would answer a client's mistake with its page."""
        path = request.scope["path"]
        if path in posts or path in gets:
            method = "POST" if path in posts else "GET"
            raise ApiError(405, f"{path} takes only {method}.", headers={"Allow": method})
        routes = ", ".join(path for path in (*posts, *gets) if "{" not in path)
        raise ApiError(404, f"There is no {request.method} {path}. The routes are {routes}.")

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request)

    app.add_route("/v1/responses/{id}", delete_response, ["DELETE"])
    for path in ("/v1", "/v1/{rest:path}", *_MISTAKES, *(path for path in posts if not path.startswith("/v1"))):
        app.add_route(path, no_such_route, _METHODS)
    app.add_exception_handler(HTTPException, refuse)
    return metrics


def _posts(endpoints: Endpoints, store: Store) -> dict[str, Endpoint]:
    generating, answering = endpoints.generating, endpoints.answering
    respond, count = partial(response_reply.plan, store), partial(response_reply.count_tokens, store)
    return {
        "/v1/chat/completions": generating(chat.ChatOptions, chat.plan, chat.FIELD_NAMES),
        "/v1/completions": generating(completions.TextOptions, completions.plan, completions.FIELD_NAMES),
        "/v1/responses": generating(responses.ResponsesOptions, respond, responses.FIELD_NAMES),
        "/v1/responses/input_tokens": answering(responses.Conversation, count, responses.FIELD_NAMES),
        "/v1/messages": generating(anthropic.MessagesOptions, messages.plan, anthropic.FIELD_NAMES),
        "/v1/messages/count_tokens": answering(anthropic.Conversation, messages.count_tokens, anthropic.FIELD_NAMES),
        "/infill": generating(infill.InfillOptions, infill.plan, infill.FIELD_NAMES),
        "/tokenize": answering(tokens.TokenizeOptions, tokens.tokenize, chat.FIELD_NAMES),
        "/detokenize": answering(tokens.DetokenizeOptions, tokens.detokenize, {}),
    }


def _gets(ready: "Callable[[], Engine]", models: Models, metrics: Metrics, store: Store) -> dict[str, Endpoint]:
    async def model(request: Request) -> Response:
        name, engine = request.path_params.get("name"), ready()
        models.check(name, engine)
        return JsonResponse(models.describe(engine) if name else models.listing(engine))

    async def response(request: Request) -> Response:
        if (stored := store.get(name := request.path_params["id"])) is None:
            raise not_stored(name, 404)
        return Response(stored.response, media_type="application/json")

    async def tokenizer_info(request: Request) -> Response:
        return JsonResponse(tokens.tokenizer_info(ready()))

    async def figures(request: Request) -> Response:
        try:
            engine = ready()
        except UnavailableError:
            engine = None
        return Response(metrics.render(engine), media_type=CONTENT_TYPE_LATEST)

    return {
        "/v1/models": model,
        "/v1/models/{name:path}": model,
        "/v1/responses/{id}": response,
        "/tokenizer_info": tokenizer_info,
        "/metrics": figures,
    }
