"""Parses GLM's calls: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>, up to the closing tag.

Nothing in a value is escaped, so its closing tag counts only where another key or the call's end follows.
"""

import re

from ...request import ToolCall
from .arguments import typed
from .json_calls import checked_call
from .parser import Tools
from .scanner import Scanner, Step
from .xml_calls import END_CALL

KEY, END_KEY, VALUE, END_VALUE = MARKERS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_NAME, _KEY = re.compile(r"[^<>\s]*"), re.compile(r"[^<\n]*")


def read_call(scanner: Scanner, tools: Tools) -> Step[ToolCall | None]:
    name, arguments = (yield from scanner.run(_NAME)), {}
    following = yield from scanner.take_after_space(KEY, END_CALL)
    while following == KEY:
        key = (yield from scanner.run(_KEY)).strip()
        if not ((yield from scanner.take(END_KEY)) and (yield from scanner.take_after_space(VALUE))):
            return None
        text, following = yield from _value(scanner)
        arguments[key] = typed(text, key, tools.get(name))
    return checked_call(name, arguments) if following else None


def _value(scanner: Scanner) -> Step[tuple[str, str]]:
    """A value, and the tag after it; no tag if the text ends first."""
    pieces: list[str] = []
    while True:
        pieces.append((yield from scanner.up_to(END_VALUE)))
        if not (yield from scanner.take(END_VALUE)):
            return "", ""
        following, space = yield from scanner.recorded(scanner.take_after_space(KEY, END_CALL))
        if following:
            return "".join(pieces), following
        pieces += [END_VALUE, space]
