"""Parses Qwen3-Coder's calls: <function=NAME><parameter=KEY>VALUE</parameter></function>.

It only looks like XML. Nothing in a value is escaped, so a tag there counts only where what follows it fits.
"""

import re
from collections.abc import Container

from ...request import ToolCall
from .arguments import parameter_names, typed
from .json_calls import checked_call
from .parser import Tools
from .scanner import Scanner, Step

FUNCTION, END_CALL = "<function=", "</tool_call>"
PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>", "</function>"
_NEXT = (PARAMETER, END_FUNCTION, END_CALL)
# The model sometimes forgets to close a value.
_UNCLOSED_PARAMETER, _UNCLOSED_FUNCTION = f"\n{PARAMETER}", f"\n{END_FUNCTION}"
VALUE_ENDS = (END_PARAMETER, _UNCLOSED_PARAMETER, _UNCLOSED_FUNCTION)
_NAME = re.compile(r"[^<>\n]*")


def read_function(scanner: Scanner, tools: Tools, *, any_name: bool) -> Step[ToolCall | None]:
    """Read on from just after FUNCTION."""
    name = yield from _name(scanner)
    if not name or not (any_name or name in tools):
        return None
    schema, arguments = tools.get(name), {}
    awaited = parameter_names(schema)
    key = yield from _next_key(scanner)
    while key:
        awaited.discard(key)
        text, following = yield from _value(scanner, awaited)
        arguments[key], key = typed(text, key, schema), following
    return None if key is None else checked_call(name, arguments)


def _name(scanner: Scanner) -> Step[str]:
    name = yield from scanner.run(_NAME)
    return name.strip() if (yield from scanner.take(">")) else ""


def _next_key(scanner: Scanner) -> Step[str | None]:
    """The next parameter's name; nothing at the function's end; None if neither comes next."""
    tag = yield from scanner.take_after_space(*_NEXT)
    if tag == PARAMETER:
        return (yield from _name(scanner)) or None
    return "" if tag else None


def _value(scanner: Scanner, awaited: Container[str]) -> Step[tuple[str, str | None]]:
    """A value without the line break at each end, and what follows it, as `_next_key` tells it."""
    pieces: list[str] = []
    while True:
        pieces.append((yield from scanner.until(VALUE_ENDS, pieces.append)))
        key, text = yield from scanner.recorded(_value_end(scanner, awaited))
        if key is not None or not text:
            value = "".join(pieces) + ("\n" if text.startswith("\n") else "")
            return value.removeprefix("\n").removesuffix("\n"), key
        pieces.append(text)


def _value_end(scanner: Scanner, awaited: Container[str]) -> Step[str | None]:
    tag = yield from scanner.take(*VALUE_ENDS)
    if tag == END_PARAMETER:
        return (yield from _next_key(scanner))
    if tag == _UNCLOSED_PARAMETER:
        key = yield from _name(scanner)
        return key if key and key in awaited else None
    return "" if (yield from scanner.take_after_space(END_CALL)) else None
