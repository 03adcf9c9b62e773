"""Brings a conversation into the form that chat templates are written for."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import RequestError
from ..request import Message

MAX_DEPTH = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")


def normalise(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def plain(value: Any, field: str, convert: Callable[[str], str], depth: int = 0) -> Any:
    """A copy made of JSON's types alone, with `convert` applied to each string.

    A template comes from the model's repository, and could call any method of a richer object.
    """
    if depth > MAX_DEPTH:
        raise RequestError(f"{field} is nested more than {MAX_DEPTH} levels deep; flatten it", field)
    if isinstance(value, str):
        return convert(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {convert(str(key)): plain(item, field, convert, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, field, convert, depth + 1) for item in value]
    raise RequestError(f"{field} holds a {type(value).__name__}; use only values that JSON can hold", field)


def _message(given: Message, where: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise _refusal(f"{where}.role must be one of {', '.join(_ROLES)}")
    if "content" in message:
        message["content"] = _content(message["content"], f"{where}.content")
    elif message["role"] not in ("assistant", "tool"):
        raise _refusal(f"{where}.content is missing; give it text")

    # Some templates take the mere presence of the key for a call, so an empty list is dropped.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, (list, tuple)):
            raise _refusal(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message.setdefault("thinking", reasoning[0])
        message["reasoning_content"] = reasoning[0]
    return message


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, (list, tuple)):
        raise _refusal(f"{where} must be text or a list of text parts")
    return "\n".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: object, where: str) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type", "text")
        if kind not in ("text", "refusal"):
            raise _refusal(f"{where} has type {str(kind)[:40]!r}, but the model reads only text")
        part = part.get(kind)
    if not isinstance(part, str):
        raise _refusal(f'{where} must be like {{"type": "text", "text": "..."}}')
    return part


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _refusal(f"{where} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Templates encode the arguments themselves. Broken JSON is what the model once wrote, and stays as it is.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    rest = {key: value for key, value in call.items() if value is not None and key not in ("name", "arguments")}
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def _refusal(message: str) -> RequestError:
    return RequestError(message, "messages")
