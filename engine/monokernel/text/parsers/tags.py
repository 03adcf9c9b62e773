"""Parses answers that mark reasoning and calls with tags in their text, as all but gpt-oss's do."""

import re
from collections.abc import Callable
from typing import Literal

from ...request import ToolCall
from .forms import ARGS, CALL, CALL_ID, MISTRAL_CALL, PYTHON_TAG, QWEN, THINK, CallForm, ThinkTags
from .json_calls import checked_call, json_call, python_calls
from .parser import Parser, Tools
from .scanner import Step
from .xml_calls import END_CALL, FUNCTION, read_function

_FENCE = "```"
# What may open a call, and what then closes it. The model's own tag counts anywhere.
# These count at the start of a line, outside fenced code. Qwen2.5-Coder often writes one for its own.
_TAGS = {
    CALL: END_CALL,
    MISTRAL_CALL: "",
    **{f"<{tag}>": f"</{tag}>" for tag in ("tools", "function", "function_call")},
}
# The rest count only before any prose: a code fence, or Llama's bare objects with semicolons between them.
_CLOSERS = {**_TAGS, PYTHON_TAG: ";", f"{_FENCE}json": _FENCE, _FENCE: _FENCE, "": ";"}
_NAME = re.compile(r"[^\s\[\]{(]*")
_MISTRAL_NAME = re.compile(r"[^\s\[\]{]*")

Thinking = Literal["never", "maybe", "begun"]  # "begun": the prompt ends with the opening tag.
Content = Literal["free", "json", "regex"]  # What a grammar holds it to.
Admits = Callable[[ToolCall], bool]


def admit_all(call: ToolCall) -> bool:
    return True


class TagParser(Parser):
    def __init__(
        self,
        thinking: Thinking = "never",
        tools: Tools | None = None,
        *,
        one_call: bool = False,
        xml: bool = False,
        form: CallForm = QWEN,
        think_tags: ThinkTags = THINK,
        content: Content = "free",
        admits: Admits = admit_all,
    ) -> None:
        """With `xml`, a call may also be a function element, before which Qwen3-Coder often leaves out its tag.

        `form` is the model's own. A call in any other escapes a grammar, so `admits` has the last word on it.
        """
        super().__init__(tools or {}, one_call)
        self._thinking, self._think_tags, self._content, self._admits = thinking, think_tags, content, admits
        self._xml, self._form, self._tag = xml, form, form.tag
        self._own = dict.fromkeys(filter(None, [form.tag, form.again]), form.end)  # With their closers.
        self._drafted = form if form.end else QWEN  # Only a call with an end can be told from the reasoning around it.

    def _answer(self) -> Step[None]:
        gap = "" if self._thinking == "never" else (yield from self._thought())
        if self._tools:
            yield from self._prose_and_calls(gap)
        else:
            self._say(gap)
            yield from self._scanner.rest(self._say)

    def _thought(self) -> Step[str]:
        """Return the whitespace consumed, if no reasoning followed it."""
        scanner, (begin, end) = self._scanner, self._think_tags
        gap = yield from scanner.space()
        if not (yield from scanner.take(begin)) and self._thinking != "begun":
            return gap
        yield from scanner.space()
        ends = (end, self._drafted.tag) if self._tools else (end,)
        while True:
            gap = yield from scanner.until(ends, self._think)
            drafts = yield from self._drafts()
            if (yield from scanner.take(end)):
                self._think((gap + drafts).rstrip())
                break
            if not (yield from scanner.peek()):
                if not self._take_as_calls(drafts):
                    self._think(gap + drafts)
                break
            self._think(gap + drafts)
        yield from scanner.take("\n\n") if self._content == "regex" else scanner.space()
        return ""

    def _drafts(self) -> Step[str]:
        """Consume a run of tagged calls within the reasoning, which are drafts unless the answer ends with them."""
        scanner, form, pieces = self._scanner, self._drafted, []
        while tag := (yield from scanner.take(form.tag)):
            pieces.append(tag)
            pieces.append((yield from scanner.until((form.end, self._think_tags.end), pieces.append)))
            pieces.append((yield from scanner.take(form.end)))
            pieces.append((yield from scanner.space()))
        return "".join(pieces)

    def _take_as_calls(self, drafts: str) -> bool:
        """A model that ends its answer here has only forgotten to close its reasoning."""
        pieces = TagParser("never", self._tools, xml=self._xml, form=self._drafted).read(drafts, last=True)
        calls = [ToolCall(piece.name, piece.text) for piece in pieces if piece.kind == "call"]
        if self.cut_short or len(calls) < len(pieces) or not all(map(self._is_offered, calls)):
            return False
        for call in calls:
            self._accept(call)
        return True

    def _prose_and_calls(self, gap: str) -> Step[None]:
        """`gap` is whitespace that is kept only if prose follows it."""
        scanner, own = self._scanner, tuple(dict.fromkeys([CALL, *self._own]))
        openers = (*self._own, *_CLOSERS) if self._content == "free" else tuple(self._own) or ("",)
        fenced = False
        while True:
            calls = self.calls
            prose = yield from self._calls(openers)
            if self.one_call and self.calls:
                self.satisfied = True
                return
            if prose or calls == self.calls:
                self._say(gap + prose)
                if self._content != "free":
                    yield from scanner.rest(self._say)
                fenced ^= prose.count(_FENCE) % 2 == 1
                markers = (*own, *[FUNCTION] * self._xml, _FENCE, *(() if fenced else (f"\n{tag}" for tag in _TAGS)))
                gap = (yield from scanner.until(markers, self._say)) + (yield from scanner.space())
                openers = own if fenced else (*own, *_TAGS)
            if not (yield from scanner.peek()):
                return

    def _calls(self, openers: tuple[str, ...]) -> Step[str]:
        """Read the calls under one opener. Return what was consumed but proved to be none."""
        scanner = self._scanner
        opened, prose = yield from scanner.recorded(self._first_call(openers))
        if opened is None:
            return prose
        opener, closers = opened
        while closers is not None:
            yield from scanner.space()
            if closers and (yield from scanner.take(closers[-1])):
                closers.pop()
                if not closers:
                    break
            elif (yield from scanner.take("}")):  # One too many.
                continue
            elif self.one_call or (yield from scanner.peek()) not in ("{", ","):
                break
            else:
                found, prose = yield from scanner.recorded(self._next_object(opener))
                if not found:
                    return prose
        if not self.one_call:
            yield from scanner.space()
        return ""

    def _first_call(self, openers: tuple[str, ...]) -> Step[tuple[str, list[str] | None] | None]:
        """Read up to the end of a call, or show that there is none.

        Return its opener, and what is yet to close: None where no further object can follow under that opener.
        """
        scanner = self._scanner
        yield from scanner.space()
        opener = yield from scanner.take(*openers)
        if not opener and "" not in openers:
            if not self._xml or (yield from scanner.peek()) != "<":
                yield from scanner.take(_FENCE)
                return None
        else:
            yield from scanner.space()
        closers = list(filter(None, [(_CLOSERS | self._own)[opener]]))
        if self._form.read and opener in self._own and (yield from scanner.peek()) not in ("{", "["):
            return (opener, None) if self._take((yield from self._form.read(scanner, self._tools)), opener) else None
        if self._xml and (yield from scanner.take(FUNCTION)):
            call = yield from read_function(scanner, self._tools, any_name=opener == CALL)
            found, closers = self._take(call, opener), closers if opener else [END_CALL]
        elif (yield from scanner.take("[")):
            yield from scanner.space()
            if (yield from scanner.peek()) == "{":
                opener = opener or "["  # A bare list is not Llama's own form.
                found, closers = (yield from self._next_object(opener)), [*closers, "]"]
            else:
                found = opener in ("", PYTHON_TAG) and self._content == "free" and (yield from self._python_list())
        elif opener == MISTRAL_CALL and (yield from scanner.peek()) != "{":
            found = yield from self._named_object()
        else:
            found = (yield from scanner.peek()) == "{" and (yield from self._next_object(opener))
        return (opener, closers) if found else None

    def _next_object(self, opener: str) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.take(",")
        yield from scanner.space()
        if (yield from scanner.peek()) != "{":
            return False
        tagged = opener in (CALL, MISTRAL_CALL, *self._own)
        return self._take(json_call((yield from scanner.braces()), tagged=tagged), opener)

    def _named_object(self) -> Step[bool]:
        """Mistral's newer form: NAME[ARGS]{...}, perhaps with an id of its own making."""
        scanner = self._scanner
        name = yield from scanner.run(_MISTRAL_NAME)
        if (yield from scanner.take(CALL_ID)):
            yield from scanner.run(_MISTRAL_NAME)
        yield from scanner.take(ARGS)
        yield from scanner.space()
        if (yield from scanner.peek()) != "{":
            return False
        return self._take(checked_call(name, (yield from scanner.braces())), MISTRAL_CALL)

    def _python_list(self) -> Step[bool]:
        """It is a list of calls only if it is the whole of the answer."""
        scanner = self._scanner
        pieces = ["[", name := (yield from scanner.run(_NAME))]
        if name not in self._tools or (yield from scanner.peek()) != "(":
            return False
        yield from scanner.rest(pieces.append)
        calls = python_calls("".join(pieces), self._tools)
        if not (calls and all(map(self._admits, calls))):
            return False
        for call in calls:
            self._accept(call)
        return True

    def _take(self, call: ToolCall | None, opener: str) -> bool:
        """Outside the model's tag, only an offered name tells a call from an answer that happens to look like one."""
        if call is None:
            return False
        if opener != self._tag or not opener:
            known = call.name in self._tools or opener == CALL
            if not known or not (opener == self._tag or self._admits(call)):
                return False
        self._accept(call)
        return True

    def _is_offered(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._admits(call)
