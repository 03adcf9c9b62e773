"""Splits a model's text into reasoning, answer and tool calls, as it streams."""

import json
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from .scanner import Scanner, Step

THINK, END_THINK = "<think>", "</think>"
CALL = "<tool_call>"

# What may open a call, and what then closes it. Qwen's tag counts anywhere. The others count only before any prose:
# Llama writes bare objects with semicolons between them, and Qwen2.5-Coder often writes a code fence for its tag.
_CLOSERS = {CALL: "</tool_call>", "<|python_tag|>": ";", "```json": "```", "```": "```", "": ";"}

Thinking = Literal["never", "maybe", "begun"]  # "begun": the prompt ends with the opening tag.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


class AnswerParser:
    """A call is given out whole, once it has proved valid. One that is malformed or cut off stays in the content."""

    def __init__(self, thinking: Thinking = "never", tools: Collection[str] = (), *, one_call: bool = False) -> None:
        self.calls = 0  # How many so far.
        self.satisfied = False  # The one call that was asked for is complete, and further text is dropped.
        self._tools = tools
        self._one_call = one_call
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._grammar = self._answer(thinking)

    def feed(self, text: str, *, last: bool = False) -> Parts:
        """Return what `text` settles. Whatever may be the start of a tag waits for more, or for `last`."""
        self._scanner.push(text, last=last)
        next(self._grammar, None)
        parts = Parts("".join(self._reasoning), "".join(self._content), tuple(self._calls))
        for gathered in (self._reasoning, self._content, self._calls):
            gathered.clear()
        return parts

    def _answer(self, thinking: Thinking) -> Step[None]:
        gap = "" if thinking == "never" else (yield from self._thought(begun=thinking == "begun"))
        if self._tools:
            yield from self._prose_and_calls(gap)
        else:
            self._content.append(gap)
            yield from self._scanner.rest(self._content.append)

    def _thought(self, *, begun: bool) -> Step[str]:
        """Return the whitespace consumed, if no reasoning followed it."""
        scanner = self._scanner
        gap = yield from scanner.space()
        if not (yield from scanner.take(THINK)) and not begun:
            return gap
        yield from scanner.space()
        yield from scanner.until(END_THINK, self._reasoning.append)
        yield from scanner.take(END_THINK)
        yield from scanner.space()
        return ""

    def _prose_and_calls(self, gap: str) -> Step[None]:
        """`gap` is whitespace that is kept only if prose follows it."""
        scanner = self._scanner
        openers = tuple(_CLOSERS)
        while True:
            prose = yield from self._call(openers)
            if prose is not None:
                self._content.append(gap + prose)
                openers = (CALL,)
                gap = yield from scanner.until(CALL, self._content.append)
            if self.satisfied or not (yield from scanner.peek()):
                return

    def _call(self, openers: tuple[str, ...]) -> Step[str | None]:
        """Read one call. If what comes next is none, return the text consumed."""
        scanner = self._scanner
        text = yield from scanner.space()
        opener = yield from scanner.take(*openers)
        text += opener + (yield from scanner.space())
        if (yield from scanner.peek()) != "{":
            return text
        body = yield from scanner.braces()
        call = _decode(body)
        # Without the tag, only an offered name tells a call from an answer that happens to be JSON.
        if call is None or (opener != CALL and call.name not in self._tools):
            return text + body
        self._calls.append(call)
        self.calls += 1
        self.satisfied = self._one_call
        yield from scanner.space()
        yield from scanner.take(_CLOSERS[opener])
        yield from scanner.space()
        return None


def _decode(body: str) -> ToolCall | None:
    try:
        call = json.loads(body, strict=False)  # Models put real line breaks in strings of code.
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if arguments is None and call.keys() <= {"type", "name", "arguments", "parameters"}:
            arguments = {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
        if not (isinstance(name, str) and name and name.isprintable() and isinstance(arguments, dict)):
            return None
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return ToolCall(name, encoded.encode(errors="backslashreplace").decode())  # Half a surrogate pair stays escaped.
