"""Fits a conversation to gpt-oss's template, which drops or refuses much that OpenAI's form allows."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import RequestError

Json = dict[str, Any]

EFFORTS = ("low", "medium", "high")
_INSTRUCTING = ("system", "developer")


def check_options(options: Mapping[str, Any], template: str) -> None:
    """The template takes these without complaint, but they would not do what they say."""
    choices = f"use a reasoning_effort of {', '.join(EFFORTS[:-1])} or {EFFORTS[-1]}"
    if options.get("reasoning_effort", EFFORTS[0]) not in EFFORTS:
        raise RequestError(f"This model knows no such reasoning_effort; {choices}", "template_options")
    if "enable_thinking" in options and "enable_thinking" not in template:
        raise RequestError(f"This model always reasons; in place of enable_thinking, {choices}", "template_options")
    if options.get("builtin_tools"):
        raise RequestError("builtin_tools are not run here; offer functions as tools", "template_options")


def fit_messages(messages: list[Json]) -> list[Json]:
    """The template reads instructions only at the start, and only a turn's first call."""
    instructions = [message["content"] for message in messages if message["role"] in _INSTRUCTING]
    turns: list[tuple[Json, list[Json]]] = []  # Each with the results that follow it.
    if instructions:
        turns.append(({"role": "developer", "content": "\n\n".join(instructions)}, []))
    for message in messages:
        if message["role"] == "tool" and turns and _has_calls(turns[-1][0]):
            turns[-1][1].append(message)
        elif message["role"] not in _INSTRUCTING:
            turns.append((message, []))
    return [part for turn, results in turns for part in (_exchanges(turn, results) if _has_calls(turn) else [turn])]


def _has_calls(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" in message


def _exchanges(turn: Json, given: list[Json]) -> Iterator[Json]:
    """Each call and then its result, since the template names a result after the call before it."""
    calls, results = turn["tool_calls"], defaultdict[str, deque[Json]](deque)
    ids = {str(call["id"]) for call in calls if "id" in call}
    for result in given:
        key = str(result.get("tool_call_id"))
        results[key if key in ids else ""].append(result)
    # The template has one place for what was said before a call, and refuses a turn with both.
    said = "\n\n".join(str(turn[key]) for key in ("thinking", "content") if turn.get(key))
    for index, call in enumerate(calls):
        yield {"role": "assistant", "tool_calls": [call], **({"thinking": said} if said and not index else {})}
        if waiting := results[str(call.get("id"))] or results[""]:
            yield waiting.popleft()
    for left in results.values():
        yield from left


def fit_tool(tool: Json) -> Json:
    """The template needs a description, and takes the default of a choice for text."""
    function = tool.get("function", tool)
    if not isinstance(function, dict):
        return tool
    function = {**function, "description": function.get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
        function["parameters"] = {**parameters, "properties": {key: _fit(each) for key, each in properties.items()}}
    return {"type": "function", "function": function}


def _fit(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
