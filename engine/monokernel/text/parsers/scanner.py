"""Reads text that arrives in pieces as if it were all there.

Each reading step is a generator that yields while it lacks the text to decide. A parser written with them
therefore gives the same result for any split of its input, and looks at each character a bounded number of times.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}<`]*')


class Scanner:
    def __init__(self) -> None:
        self.position = 0  # Characters consumed.
        self._text = ""
        self._at = 0
        self._closed = False
        self._consumed: list[str] | None = None  # While a step is recorded.

    def push(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._closed = self._text[self._at :] + text, 0, last

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._closed:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *literals: str) -> Step[str]:
        """Consume the first of `literals` that comes next, and return it; else return nothing."""
        for literal in literals:
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
                if self._closed or not literal.startswith(ahead):
                    break
                yield
            else:
                return self._advance(len(literal))
        return ""

    def space(self) -> Step[str]:
        return self.run(_SPACE)

    def take_after_space(self, *literals: str) -> Step[str]:
        """The whitespace is consumed in any case."""
        yield from self.space()
        return (yield from self.take(*literals))

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Consume and return the longest run of a class of characters."""
        parts: list[str] = []
        yield from self.stream(characters, parts.append)
        return "".join(parts)

    def stream(self, characters: re.Pattern[str], emit: Callable[[str], None]) -> Step[None]:
        """Emit that run as it arrives."""
        while (yield from self.peek()) and (run := characters.match(self._text, self._at)) and run[0]:
            emit(self._advance(len(run[0])))

    def recorded(self, step: Step[T]) -> Step[tuple[T, str]]:
        """What `step` returns, and the text that it consumed."""
        outer, self._consumed = self._consumed, []
        result = yield from step
        text, self._consumed = "".join(self._consumed), outer
        if outer is not None:
            outer.append(text)
        return result, text

    def until(self, markers: tuple[str, ...], emit: Callable[[str], None]) -> Step[str]:
        """Emit text as it arrives, up to a marker or the end. Whitespace just before a marker is returned instead."""
        gap: list[str] = []
        while True:
            found = _first_of(markers).search(self._text, self._at)
            end = found.start() if found else len(self._text) - (0 if self._closed else max(map(self._begun, markers)))
            if words := self._advance(len(self._text[self._at : end].rstrip())):
                emit("".join(gap) + words)
                gap.clear()
            gap.append(self._advance(end - self._at))
            if found:
                return "".join(gap)
            if self._closed:
                emit("".join(gap))
                return ""
            yield

    def up_to(self, marker: str) -> Step[str]:
        """Consume and return all before the marker, or the end."""
        parts: list[str] = []
        gap = yield from self.until((marker,), parts.append)
        return "".join(parts) + gap

    def rest(self, emit: Callable[[str], None]) -> Step[None]:
        while (yield from self.peek()):
            emit(self._advance(len(self._text) - self._at))

    def braces(self) -> Step[str]:
        """Consume from an opening brace to its partner, or to a tag or fence that shows the partner is missing."""
        parts: list[str] = []
        depth = 0
        while mark := (yield from self.take("{", "}", '"')):
            parts.append(mark)
            if mark == '"':
                parts.append((yield from self.string()))
            else:
                depth += 1 if mark == "{" else -1
                if depth == 0:
                    break
            parts.append((yield from self.run(_BETWEEN_STRINGS)))
        return "".join(parts)

    def string(self) -> Step[str]:
        """The rest of a JSON string, with its closing quote."""
        parts: list[str] = []
        while True:
            parts.append((yield from self.run(_IN_STRING)))
            parts.append(mark := (yield from self.take('"', "\\")))
            if mark != "\\":
                return "".join(parts)
            parts.append(self._advance(len((yield from self.peek()))))

    def _begun(self, marker: str) -> int:
        """How many of the last characters could be the start of `marker`."""
        return next((n for n in range(len(marker) - 1, 0, -1) if self._text.endswith(marker[:n], self._at)), 0)

    def _advance(self, count: int) -> str:
        self._at += count
        self.position += count
        text = self._text[self._at - count : self._at]
        if self._consumed is not None:
            self._consumed.append(text)
        return text


@cache
def _first_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
