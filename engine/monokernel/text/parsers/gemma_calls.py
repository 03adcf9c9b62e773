"""Parses Gemma 4's calls: call:NAME{KEY:VALUE}, up to the closing tag.

The arguments are JSON but for two things: keys are bare, and a string lies unescaped between two QUOTEs. Any value may
also be plain JSON, which a grammar asks for where it could not hold this form to a schema.
"""

import json
import re

from ...request import ToolCall
from .json_calls import checked_call
from .parser import Tools
from .scanner import Scanner, Step

CALL, END_CALL, NAME, QUOTE = "<|tool_call>", "<tool_call|>", "call:", '<|"|>'
WORD = r'[^{}\[\],:"<]'  # A character of a key, a number or a constant.
_NAME, _WORD = re.compile(r"[^{<\s]*"), re.compile(f"{WORD}*")


def read_call(scanner: Scanner, tools: Tools) -> Step[ToolCall | None]:
    if not (yield from scanner.take(NAME)):
        return None
    name = yield from scanner.run(_NAME)
    arguments = yield from _as_json(scanner)
    return checked_call(name, arguments) if (yield from scanner.take(END_CALL)) else None


def _as_json(scanner: Scanner) -> Step[str]:
    """Read up to a tag that is in no string."""
    parts = []
    while True:
        word = (yield from scanner.run(_WORD)).strip()
        mark = yield from scanner.take(*'{}[],:"', QUOTE)
        # Earlier templates show a null as Python prints it.
        parts.append(json.dumps(word) if word and mark == ":" else "null" if word == "None" else word)
        if mark == QUOTE:
            parts.append(json.dumps((yield from scanner.up_to(QUOTE))))
            yield from scanner.take(QUOTE)
        elif mark == '"':
            parts += [mark, (yield from scanner.string())]
        elif mark:
            parts.append(mark)
        else:
            return "".join(parts)
