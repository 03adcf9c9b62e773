"""Grammars of calls whose arguments are bare text between tags, as Qwen3-Coder and GLM write them."""

from dataclasses import dataclass
from typing import Any

from ..parsers import glm_calls
from ..parsers.arguments import allowed_types
from ..parsers.xml_calls import END_FUNCTION, FUNCTION, PARAMETER, VALUE_ENDS
from .lark import ANNOTATIONS, is_plain_object, json_part, literal, property_pointer, text_without, words_of
from .schema import Json


@dataclass(frozen=True)
class Syntax:
    name: tuple[str, str]  # What encloses the function's name,
    key: tuple[str, str]  # and a key.
    value_ends: tuple[str, ...]  # A value's closing tag, and anything else at which the parser may end it.
    value: str = ""  # Pieces of rules: what opens a value,
    margin: str = ""  # what the parser drops at each end of one,
    end: str = ""  # and what follows the last.

    @property
    def raw_terminal(self) -> str:
        return f"RAW: {text_without(*self.value_ends)} {literal(self.value_ends[0])}"

    def call(self, name: str, schema: Json | None) -> str | None:
        """None if this form can't be held to the schema."""
        before, after = map(literal, self.key)
        parameters = [f"({before} /[^<>\\s]+/ {after} {self.value} RAW SPACE?)*"]
        if schema:
            if not is_plain_object(schema):
                return None
            parameters = []
            for key, each in schema.get("properties", {}).items():
                if key.split() != [key] or {*key} & {*"<>"} or not (value := self._value(key, each, schema)):
                    return None
                optional = "" if key in schema.get("required", ()) else "?"
                parameters.append(f"({literal(key.join(self.key))} {self.value} {value} SPACE?){optional}")
        return f"{literal(name.join(self.name))} SPACE? {' '.join(parameters)} {self.end}"

    def _value(self, key: str, schema: Any, root: Json) -> str | None:
        if not isinstance(schema, dict):
            return None
        if _takes_any_text(schema):
            return "RAW"
        if (types := allowed_types(schema, root)) and "string" not in types:
            body = json_part(root, property_pointer(key))
        elif words := words_of(schema):
            body = f"({' | '.join(map(literal, words))})"
        else:
            return None
        return f"{self.margin} {body} {self.margin} {literal(self.value_ends[0])}"


QWEN = Syntax(
    name=(FUNCTION, ">"),
    key=(PARAMETER, ">"),
    value_ends=VALUE_ENDS,
    margin=r'"\n"?',
    end=literal(END_FUNCTION),
)
GLM = Syntax(
    name=("", ""),
    key=(glm_calls.KEY, glm_calls.END_KEY),
    value=f"SPACE? {literal(glm_calls.VALUE)}",
    value_ends=(glm_calls.END_VALUE,),
)


def _takes_any_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    keywords, types = schema.keys() - ANNOTATIONS, schema.get("type", "string")
    if keywords == {"anyOf"}:
        rest = [each for each in schema["anyOf"] if each != {"type": "null"}]
        return len(rest) == 1 and _takes_any_text(rest[0])
    return keywords <= {"type"} and "string" in (types if isinstance(types, list) else [types])
