"""Fits a conversation, as agents really send it, to a chat template that would refuse it or lose part of it.

Templates don't say what they can't take, so each is tried once on small conversations. A repair is made only for a
template that fails its trial, and keeps earlier turns as they were, so that the prefix cache still holds.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, groupby, pairwise, takewhile
from typing import Any

from ..errors import RequestError

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]

_WORD = re.compile(r"Probe\d+\.")  # Each of a trial's texts is one, and must show in the prompt.
_NUMBERS = count(1)
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_RESULT = "result"
_SILENCE = {"role": "user", "content": ""}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _PARAMETERS}}]


def _instructs(message: Json) -> bool:
    return message["role"] in ("system", "developer")


def _joined(messages: list[Json]) -> Json:
    """The last of them, with the text of all."""
    if len(messages) == 1:
        return messages[0]
    return {**messages[-1], "content": "\n\n".join(filter(None, (each.get("content") for each in messages)))}


def _with_calls(message: Json, change: Callable[[Json], Json]) -> Json:
    return {**message, "tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else message


def _shorten_ids(messages: list[Json]) -> Iterator[Json]:
    """Mistral's are nine letters or digits."""

    def short(given: object) -> str:
        text = str(given)
        return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            yield {**message, "tool_call_id": short(message.get("tool_call_id"))}
        else:
            yield _with_calls(message, lambda call: {**call, "id": short(call.get("id"))})


def _wrap_arguments(messages: list[Json]) -> Iterator[Json]:
    """Arguments that are no JSON object, such as those of a call that was cut off, become a value in one."""

    def wrap(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        wrapped = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return {**call, "function": {**call["function"], "arguments": wrapped}}

    return (_with_calls(message, wrap) for message in messages)


def _arguments_as_json(messages: list[Json]) -> Iterator[Json]:
    def encode(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    return (_with_calls(message, encode) for message in messages)


def _json_and_null_content(messages: list[Json]) -> Iterator[Json]:
    """DeepSeek V3's first template tells a call by its null content."""
    turns = _arguments_as_json(list(_text_apart_from_calls(messages)))
    return ({**turn, "content": None} if "tool_calls" in turn else turn for turn in turns)


def _one_call_a_turn(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        calls = message.get("tool_calls", ())
        yield {**message, "tool_calls": calls[:1]} if calls else message
        yield from ({"role": "assistant", "tool_calls": [call]} for call in calls[1:])


def _text_apart_from_calls(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        if "tool_calls" in message and message.get("content"):
            yield {"role": "assistant", "content": message["content"]}
            message = {key: value for key, value in message.items() if key != "content"}
        yield message


def _user_before_calls(messages: list[Json]) -> Iterator[Json]:
    """Where the assistant may speak only once for each time that the user does, however many calls come between."""
    for previous, message in pairwise([{}, *messages]):
        if "tool_calls" in message and previous.get("role") == "assistant" and "tool_calls" not in previous:
            yield _SILENCE
        yield message


def _join_opening_instructions(messages: list[Json]) -> Iterator[Json]:
    if opening := list(takewhile(_instructs, messages)):
        yield {**_joined(opening), "role": opening[0]["role"]}
    yield from messages[len(opening) :]


def _late_instructions_as_user(messages: list[Json]) -> Iterator[Json]:
    opening = len(list(takewhile(_instructs, messages)))
    return (
        {**each, "role": "user"} if at >= opening and _instructs(each) else each for at, each in enumerate(messages)
    )


def _instructions_as_user(messages: list[Json]) -> Iterator[Json]:
    return ({**each, "role": "user"} if _instructs(each) else each for each in messages)


def _drop_silences(messages: list[Json]) -> Iterator[Json]:
    """An answer that was cut off in its reasoning says nothing."""
    return (each for each in messages if each["role"] != "assistant" or each.get("content") or "tool_calls" in each)


def _join_repeated_roles(messages: list[Json]) -> Iterator[Json]:
    for (role, calls), run in groupby(messages, lambda each: (each["role"], "tool_calls" in each)):
        turns = list(run)
        yield from [_joined(turns)] if role in ("user", "assistant") and not calls else turns


def _user_into_result(messages: list[Json]) -> Iterator[Json]:
    """Where the assistant must answer a result before the user may speak."""
    runs: list[list[Json]] = []
    for message in messages:
        if runs and runs[-1][0]["role"] == "tool" and message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
    return ({**run[0], "content": _joined(run)["content"]} if run[1:] else run[0] for run in runs)


def _user_first(messages: list[Json]) -> Iterator[Json]:
    opening = list(takewhile(_instructs, messages))
    rest = messages[len(opening) :]
    unasked = not rest or rest[0]["role"] == "assistant"
    return iter([*opening, *[_SILENCE] * unasked, *rest])


def _said(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"Probe{next(_NUMBERS)}."} for role in roles]


def _called(*ids: str, arguments: Any = None, **more: str) -> list[Json]:
    """A turn with calls, and their results."""
    function = {"name": "look", "arguments": arguments or {"key": "value"}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": _RESULT} for each in ids]
    return [{"role": "assistant", "tool_calls": calls, **more}, *results]


@dataclass(frozen=True)
class _Repair:
    make: Callable[[list[Json]], Iterator[Json]]
    trial: list[Json]
    in_order: bool = False  # The texts must show before the call's result.


_PLAIN_CALL = _said("user") + _called("a1b2c3d4e", arguments={"key": "Probe0."})
# At most one of these is made, after all other repairs, which take calls in their usual form.
_CALL_FORMS = (_Repair(_arguments_as_json, _PLAIN_CALL), _Repair(_json_and_null_content, _PLAIN_CALL))
_REPAIRS = (
    _Repair(_shorten_ids, _said("user") + _called("call_1")),
    _Repair(_wrap_arguments, _said("user") + _called("call_1", arguments='{"key": "Probe0.')),
    _Repair(_wrap_arguments, _said("user") + _called("call_1", arguments=["Probe0."])),
    _Repair(_text_apart_from_calls, _said("user") + _called("call_1", content="Probe0."), in_order=True),
    _Repair(_one_call_a_turn, _said("user") + _called("call_1", "call_2")),
    _Repair(_instructions_as_user, _said("system", "user")),
    _Repair(_instructions_as_user, _said("system", "user") + _called("call_1")),
    _Repair(_join_opening_instructions, _said("system", "system", "user")),
    _Repair(_late_instructions_as_user, _said("system", "user", "assistant", "system", "user")),
    _Repair(_drop_silences, [*_said("user"), {"role": "assistant", "content": ""}, *_said("user")]),
    _Repair(_join_repeated_roles, _said("user", "user", "assistant", "assistant", "user")),
    _Repair(_user_before_calls, _said("user", "assistant") + _called("call_1") + _said("assistant", "user")),
    _Repair(_user_into_result, _said("user") + _called("call_1") + _said("user")),
    _Repair(_user_first, _said("assistant", "user")),
    _Repair(_user_first, _said("system")),
)


class Fitter:
    def __init__(self, render: Render, *, tools: bool) -> None:
        """`render` is the template's. `tools` says whether it has a place for calls."""

        def passes(test: _Repair, repairs: list[_Repair]) -> bool:
            trial = json.dumps(test.trial)
            try:
                text = render(_repaired(test.trial, repairs), _TOOLS if "tool_calls" in trial else None)
            except RequestError:
                return False
            if test.in_order and _RESULT in text:
                text = text.rpartition(_RESULT)[0]
            return set(_WORD.findall(text)) >= set(_WORD.findall(trial))

        last: list[_Repair] = []
        if tools and not passes(_CALL_FORMS[0], []):
            last = [form for form in _CALL_FORMS if passes(form, [form])][:1]
        kept: list[_Repair] = []
        for index, repair in enumerate(_REPAIRS):
            applies = tools or "tool_calls" not in json.dumps(repair.trial)
            if applies and not passes(repair, [*kept, *last]):
                # A repair may need the later ones, and is kept only if the template then passes.
                kept += [repair] if passes(repair, [*kept, *_REPAIRS[index:], *last]) else []
        self._repairs = kept + last

    def fit(self, messages: list[Json]) -> list[Json]:
        return _repaired(messages, self._repairs)


def _repaired(messages: list[Json], repairs: list[_Repair]) -> list[Json]:
    for repair in repairs:
        messages = list(repair.make(messages))
    return messages
