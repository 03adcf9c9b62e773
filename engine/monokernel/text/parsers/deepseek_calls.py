"""Parses DeepSeek's calls. V3.1 writes a name, a separator and JSON; V3 puts its name and fenced JSON after it."""

import re

from ...request import ToolCall
from .json_calls import checked_call
from .parser import Tools
from .scanner import Scanner, Step

CALLS, CALL, SEPARATOR, END_CALL, END_CALLS = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
FENCE, END_FENCE = "```json", "```"
_NAME = re.compile(r"[^<{\s]*")


def read_call(scanner: Scanner, tools: Tools) -> Step[ToolCall | None]:
    yield from scanner.take(CALL)
    name = yield from scanner.run(_NAME)
    if not (yield from scanner.take(SEPARATOR)):
        return None
    name = (yield from scanner.run(_NAME)) or name
    yield from scanner.take_after_space(FENCE)
    yield from scanner.space()
    arguments = yield from scanner.braces()
    yield from scanner.take_after_space(END_FENCE)
    if not (yield from scanner.take_after_space(END_CALL)) or not (call := checked_call(name, arguments)):
        return None
    yield from scanner.take_after_space(END_CALLS)
    return call


def written(name: str, arguments: str, *, fenced: bool) -> str:
    body = f"function{SEPARATOR}{name}\n{FENCE}\n{arguments}\n{END_FENCE}" if fenced else name + SEPARATOR + arguments
    return CALLS + CALL + body + END_CALL + END_CALLS
