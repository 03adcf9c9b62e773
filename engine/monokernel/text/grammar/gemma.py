"""The grammar of Gemma 4's calls. A value that its own syntax can't be held to is written as JSON."""

import re
from collections.abc import Mapping
from typing import Any

from ..parsers.gemma_calls import END_CALL, NAME, QUOTE, WORD
from .lark import (
    ANNOTATIONS,
    is_plain_object,
    json_object,
    json_part,
    literal,
    property_pointer,
    text_without,
    words_of,
)
from .schema import Json

_ANYTHING = rf"""
any_value: STRING | NUMBER | "true" | "false" | "null" | any_object | "[" (any_value ("," any_value)*)? "]"
any_object: "{{" (KEY any_value ("," KEY any_value)*)? "}}"
STRING: {literal(QUOTE)} {text_without(QUOTE)} {literal(QUOTE)}
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?/
KEY: (/{WORD}/ & /[!-~]|\p{{L}}/) /{WORD}*:/"""
_KEY = re.compile(f"{WORD}+")
_DEFINITION = re.compile(r"#(/(\$defs|definitions)/(\w+))", re.ASCII)
_SCALARS = ("integer", "number", "boolean", "null")
_MOST_COUNTED = 64  # Items of an array.


def call_body(tools: Mapping[str, Json | None]) -> str:
    """The body of the rule for what follows the tag, and on further lines the rules that it needs."""
    rules: list[str] = []
    calls = [f"{literal(NAME + name)} {_Writer(each or {}, rules).arguments()}" for name, each in tools.items()]
    return "\n".join([f"({' | '.join(calls)}) {literal(END_CALL)}", *rules]) + _ANYTHING


class _Writer:
    """Appends to `rules` those of one tool's schema."""

    def __init__(self, root: Json, rules: list[str]) -> None:
        self._root, self._rules = root, rules
        self._defined: dict[str, str] = {}

    def arguments(self) -> str:
        return self._object(self._root, "") or json_object(self._root)

    def _value(self, schema: Any, pointer: str) -> str:
        return self._own_form(schema, pointer) or json_part(self._root, pointer)

    def _own_form(self, schema: Any, pointer: str) -> str | None:
        if not isinstance(schema, dict):
            return "any_value" if schema is True else None
        keywords, kind = schema.keys() - ANNOTATIONS, schema.get("type")
        if not keywords:
            return "any_value"
        if words := words_of(schema):
            return _any_of([literal(QUOTE + word + QUOTE) for word in words])
        if keywords == {"$ref"}:
            return self._definition(schema["$ref"])
        if keywords == {"anyOf"}:
            return _any_of([self._value(each, f"{pointer}/anyOf/{at}") for at, each in enumerate(schema["anyOf"])])
        kinds = kind if isinstance(kind, list) else [kind]
        if keywords == {"type"} and "string" in kinds and all(each in ("string", *_SCALARS) for each in kinds):
            return _any_of(["STRING" if each == "string" else json_part({"type": each}, "") for each in kinds])
        if kind == "array" and keywords <= {"type", "items", "minItems", "maxItems"}:
            return self._array(schema, pointer)
        return self._object(schema, pointer) if kind == "object" else None

    def _definition(self, reference: str) -> str | None:
        if not (found := _DEFINITION.fullmatch(reference)):
            return None
        if reference not in self._defined:
            at = len(self._rules)
            self._defined[reference] = self._rule("")  # Named first, since it may refer to itself.
            self._rules[at] += self._value(self._root.get(found[2], {}).get(found[3]), found[1])
        return self._defined[reference]

    def _array(self, schema: Json, pointer: str) -> str | None:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if least > _MOST_COUNTED or not (most is None or max(least, 1) < most <= _MOST_COUNTED):
            return None
        item = self._rule(self._value(schema.get("items", True), f"{pointer}/items"))
        items = f'{item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'("[" ({items}){"" if least else "?"} "]")'

    def _object(self, schema: Json, pointer: str) -> str | None:
        """Its keys come as the template sorts them, in which order the model has seen them."""
        properties = schema.get("properties", {})
        if not is_plain_object(schema) or not all(_KEY.fullmatch(key) and key == key.strip() for key in properties):
            return None
        if not properties and (others := schema.get("additionalProperties", True)) is not False:
            return "any_object" if others is True else None
        whole = rest = '""'  # From this key on: with no member before, and after one.
        for key in sorted(properties, key=str.lower, reverse=True):
            member = self._rule(f"{literal(f'{key}:')} {self._value(properties[key], pointer + property_pointer(key))}")
            required = key in schema.get("required", ())
            whole = self._rule(f"{member} {rest}" + ("" if required else f" | {whole}"))
            rest = self._rule(f'("," {member}){"" if required else "?"} {rest}')
        return f'("{{" {whole} "}}")'

    def _rule(self, body: str) -> str:
        name = f"part_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


def _any_of(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"
