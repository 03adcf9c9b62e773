"""The tools that a request offers, and a plain prompt for a model whose template has no place for them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..request import Request
from .dialect import Calls
from .parsers import deepseek_calls
from .parsers.forms import CALL, FORMS
from .parsers.xml_calls import END_CALL

Json = dict[str, Any]

_INSTRUCTIONS = """\
You can use these tools:
{tools}

To use a tool, write its name and its arguments as JSON between these tags, and then stop:
{example}
The result comes in the next message. If you need no tool, just answer."""
_EXAMPLE_ARGUMENTS = '{"a parameter": "its value"}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Any
    strict: bool
    untaught: bool  # It reaches the model through the plain prompt.


def offered(request: Request, *, untaught: bool = False) -> list[Tool]:
    """Each may come with or without OpenAI's wrapper."""
    functions = [tool.get("function", tool) for tool in request.tools or ()]
    return [
        Tool(str(each.get("name")), each.get("parameters"), each.get("strict") is True, untaught)
        for each in functions
        if isinstance(each, Mapping)
    ]


def with_tool_prompt(messages: list[Json], tools: list[Json], calls: Calls | None) -> list[Json]:
    """The tools follow the system message, or become it. Phi's template has a field for them there."""
    functions = [each for tool in tools if isinstance(each := tool.get("function", tool), dict)]
    shown = [{key: each[key] for key in ("name", "description", "parameters") if key in each} for each in functions]
    first, *rest = messages if messages[0]["role"] in ("system", "developer") else [{"role": "system"}, *messages]
    if calls == "phi":
        return [{"content": "You may call these tools.", **first, "tools": _dumps(shown)}, *rest]
    if calls in ("deepseek", "deepseek_fenced"):
        example = deepseek_calls.written("NAME", _EXAMPLE_ARGUMENTS, fenced=calls == "deepseek_fenced")
    else:
        example = tagged("the tool's name", _EXAMPLE_ARGUMENTS)
    prompt = _INSTRUCTIONS.format(tools="\n".join(map(_dumps, shown)), example=example)
    return [{**first, "content": f"{first['content']}\n\n{prompt}" if "content" in first else prompt}, *rest]


def with_phi_calls(message: Json) -> Json:
    """Phi's template shows a result, but leaves its calls to the caller."""
    if "tool_calls" not in message:
        return message
    form, calls = FORMS["phi"], _dumps([call["function"] for call in message["tool_calls"]])
    return {"role": message["role"], "content": f"{message.get('content', '')}{form.tag}{calls}{form.end}"}


def with_calls_as_text(messages: list[Json]) -> list[Json]:
    """Calls are written as the plain prompt asks for them, and results become the user's words."""
    turns: list[Json] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message.get('content', '')}\n</tool_response>"
            if previous.get("role") == "tool":
                turns[-1]["content"].append(result)
            else:
                turns.append({"role": "user", "content": [result]})
        else:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [tagged(each["name"], _dumps(each["arguments"])) for each in functions]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append({**rest, "content": [*filter(None, [message.get("content")]), *calls]})
    return [{**turn, "content": "\n".join(turn["content"])} for turn in turns]


def call_json(name: str, arguments: str) -> str:
    """`arguments` is JSON already."""
    return f'{{"name": {_dumps(name)}, "arguments": {arguments}}}'


def tagged(name: str, arguments: str) -> str:
    return f"{CALL}\n{call_json(name, arguments)}\n{END_CALL}"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
