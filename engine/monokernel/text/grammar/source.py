"""Writes the grammar of a whole answer, in llguidance's dialect of Lark.

It must read an answer as the parsers in ../parsers do. It is as permissive as that allows, because each token that it
refuses costs a backend more than one that it accepts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from llguidance import regex_to_lark

from ..dialect import Dialect
from ..parsers import deepseek_calls
from ..parsers.forms import ARGS, PYTHON_TAG, THINK
from ..parsers.tags import Thinking
from . import elements, gemma
from .lark import json_body, json_object, literal
from .schema import Json, check_pattern, embedded, refusal

_TERMINALS = r"""
TEXT: /(?s:.*)/
SPACE: /[ \n]{1,4}/
"""


@dataclass(frozen=True)
class Shape:
    """What an answer must look like."""

    content: str | None  # A rule's body; None where the content is free.
    tools: Mapping[str, Json | None]  # The schema that each tool's arguments must fit; None for any object.
    required: bool = False
    one_call: bool = False
    exact: bool = False  # The content may begin with whitespace, so what parts it from the reasoning is fixed.


def json_rule(schema: Json, field: str) -> str:
    return json_body(embedded(schema, "", field))


def call_rule(tools: Mapping[str, Json | None]) -> str:
    """An object with the name of one of `tools`, and its arguments."""
    return json_body(_call_objects(tools))


def regex_rule(regex: str) -> str:
    r"""\d, \w and \s are ASCII."""
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise refusal("it ends with a backslash that escapes nothing", "regex")
    check_pattern(regex, "regex")
    return f"/{regex_to_lark(regex, 'dws')}/" if regex else '""'


def answer_grammar(shape: Shape, dialect: Dialect, thinking: Thinking, token_id: Callable[[str], int | None]) -> str:
    def token(name: str) -> str:
        return "" if (found := token_id(name)) is None else f"<[{found}]>"

    rules = _channels(shape, token) if dialect.channels else _tags(shape, dialect, thinking, token)
    return "\n".join(rules) + _TERMINALS


def _tags(shape: Shape, dialect: Dialect, thinking: Thinking, token: Callable[[str], str]) -> list[str]:
    tag, body = (dialect.form.tag, _call(shape, dialect)) if shape.tools else ("", "")
    begin, end = map(literal, dialect.think_tags or THINK)
    rules = [f"call: {body}"] if body else []
    opener = literal(tag) if tag else f"{token(PYTHON_TAG)}?" if token(PYTHON_TAG) else ""
    later = "" if shape.one_call else f" (SPACE? {opener} call)*" if tag else ' (";"? SPACE? call)*'
    calls = f"{opener} call{later}"
    free = not shape.required and shape.content is None
    if not free:
        choices = [calls if shape.tools else None, None if shape.required else shape.content]
        rules += [f"answer: {' | '.join(filter(None, choices))}", "direct: answer"]
    for rule, text in (("answer", "TEXT"), ("direct", "UNTHINKING")) if free else ():
        if tag:
            rules += [f"{rule}: {text} | {rule}_lead call {'' if shape.one_call else '(answer_lead call)* TEXT'}"]
            rules += [f"{rule}_lead[lazy]: {text} {opener}"]
        else:  # With no tag, an answer that opens with a brace is a call.
            rules += [f"{rule}: {calls} | {rule.upper()}", rf"{rule.upper()}: {text} & ~/\s*\{{(?s:.*)/"]

    gap = "" if free else r'"\n\n"' if shape.exact else "SPACE?"
    reasoning = "THINKING" if thinking == "maybe" else "TEXT"
    reasoned = f"thought {gap} answer" + (f" | {reasoning}" if free else "")
    start = {"never": "answer", "begun": reasoned, "maybe": f"{reasoned} | direct"}[thinking]
    rules += [rf"THINKING: /\s*/ {begin} TEXT", "UNTHINKING: TEXT & ~THINKING"]
    return [f"start: {start}", f"thought[lazy]: {reasoning} {end}", *rules]


def _call(shape: Shape, dialect: Dialect) -> str:
    """The body of the rule for what follows the tag, and on further lines any rules that it needs."""
    tools, end = shape.tools, literal(dialect.form.end)
    match dialect.calls:
        case "llama":
            return json_body(_call_objects(tools, "parameters", before={"type": {"const": "function"}}))
        case "mistral" | "phi":
            call = json_body(_call_objects(tools, after={"id": {"type": "string"}}))
            listed = f'SPACE? "[" {call} {"" if shape.one_call else f"""("," SPACE? {call})*"""} "]"'
            return f"{listed} SPACE? {end}" if dialect.form.end else listed
        case "mistral_args":
            named = (f"{literal(name)} call_id? {literal(ARGS)} {json_object(each)}" for name, each in tools.items())
            return " | ".join(named) + '\ncall_id: "[CALL_ID]" /[a-zA-Z0-9]{9}/'
        case "xml" | "glm":
            syntax = elements.QWEN if dialect.calls == "xml" else elements.GLM
            own = {name: syntax.call(name, schema) for name, schema in tools.items()}
            # A value that raw text could not be held to is written as JSON, which the parser also reads.
            others = {name: tools[name] for name, element in own.items() if element is None}
            forms = [*filter(None, own.values()), *([call_rule(others)] if others else [])]
            return f"SPACE? ({' | '.join(forms)}) SPACE? {end}\n{syntax.raw_terminal}"
        case "gemma":
            return gemma.call_body(tools)
        case "deepseek" | "deepseek_fenced":
            each = " | ".join(_deepseek(*tool, fenced=dialect.calls != "deepseek") for tool in tools.items())
            one = f"{literal(deepseek_calls.CALL)} ({each}) {literal(deepseek_calls.END_CALL)} SPACE?"
            return f"one_call{'' if shape.one_call else '+'} {end}\none_call: {one}"
    return f"SPACE? {call_rule(tools)} SPACE? {end}"


def _deepseek(name: str, schema: Json | None, *, fenced: bool) -> str:
    if not fenced:
        return f"{literal(name + deepseek_calls.SEPARATOR)} {json_object(schema)}"
    head = f"function{deepseek_calls.SEPARATOR}{name}\n{deepseek_calls.FENCE}\n"
    return f"{literal(head)} {json_object(schema)} SPACE? {literal(deepseek_calls.END_FENCE)}"


def _call_objects(
    tools: Mapping[str, Json | None], key: str = "arguments", before: Json | None = None, after: Json | None = None
) -> Json:
    def call(index: int, name: str, schema: Json | None) -> Json:
        arguments = {"type": "object", "allOf": [{"$ref": f"#/$defs/{index}"}]} if schema else {"type": "object"}
        properties = {**(before or {}), "name": {"const": name}, key: arguments, **(after or {})}
        return {"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": False}

    schemas = {str(at): embedded(each, f"/$defs/{at}", "tools") for at, each in enumerate(tools.values()) if each}
    return {"anyOf": [call(index, *tool) for index, tool in enumerate(tools.items())], "$defs": schemas}


def _channels(shape: Shape, token: Callable[[str], str]) -> list[str]:
    channel, message, constrain = token("<|channel|>"), token("<|message|>"), token("<|constrain|>")
    next_message = f'{token("<|end|>")} {token("<|start|>")} "assistant"'
    free = not shape.required and shape.content is None
    rules = [
        f'aside: {channel} ("analysis"{""" | "commentary" """ if free else ""}) {message} TEXT',
        f'typed: {f"(SPACE? {constrain} | SPACE)" if constrain else "SPACE"} "json" | SPACE',
    ]
    endings = [] if shape.required else [f'{channel} "final" typed? {message} {shape.content or "TEXT"}']
    for name, schema in shape.tools.items():
        recipient = literal(f"to=functions.{name}")
        header = f'{channel} ("commentary" | "analysis") SPACE {recipient} | SPACE {recipient} {channel} "commentary"'
        endings.append(f"({header}) typed? {message} {json_object(schema)}")
    return [f"start: (aside {next_message})* ({' | '.join(endings)}{' | aside' if free else ''})", *rules]
