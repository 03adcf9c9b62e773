"""Pieces of rules in llguidance's dialect of Lark, and what a schema lets a form other than JSON express."""

import json
from typing import Any
from urllib.parse import quote

from .schema import Json, embedded, with_options

ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema"}
_PLAIN_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(*markers: str) -> str:
    return f"(TEXT & ~(TEXT ({' | '.join(map(literal, markers))}) TEXT))"


def json_body(schema: Json) -> str:
    return f"%json {json.dumps(with_options(schema))}"


def json_object(schema: Json | None) -> str:
    return json_part(schema or {}, "", type="object")


def json_part(root: Json, pointer: str, **also: str) -> str:
    whole = embedded(root, "/$defs/whole", "tools")
    return json_body({"$defs": {"whole": whole}, "allOf": [{"$ref": f"#/$defs/whole{pointer}"}], **also})


def property_pointer(key: str) -> str:
    return "/properties/" + quote(key.replace("~", "~0").replace("/", "~1"), safe="")


def is_plain_object(schema: Json) -> bool:
    """Whether its properties, each by itself, make it valid."""
    return schema.keys() <= _PLAIN_OBJECT and schema.get("properties", {}).keys() >= set(schema.get("required", ()))


def words_of(schema: Json) -> list[Any]:
    """The choices of a schema that only lists strings which need no escapes; else none."""
    words = schema.get("enum") or []
    plain = all(isinstance(word, str) and word and word.isprintable() and "<" not in word for word in words)
    typed = schema.get("type", "string") in ("string", ["string"])
    return words if plain and typed and schema.keys() <= ANNOTATIONS | {"type", "enum"} else []
