"""The text of an answer that came on channels, written with the tags that other models use."""

from collections.abc import Iterable, Sequence

from .answer import Answer
from .parsers.forms import THINK
from .parsers.harmony import END, MARKS, START, ChannelParser
from .tokenizer import Tokenizer
from .tools import tagged

_DEFUSED = f"{THINK.end[:-1]}\u2060>"  # With a word joiner, so that reasoning about the tag does not end at it.


class Transcript(Answer):
    """Reasoning, then content, then calls. Reasoning that follows content has no place, and is only in the blocks.

    It reads the tokens, since text can't tell a marker from its spelling.
    """

    def __init__(self, parser: ChannelParser, tokenizer: Tokenizer, stops: Iterable[str]) -> None:
        super().__init__(parser, stops)
        self._token_bytes = tokenizer.token_bytes
        self._marks = dict.fromkeys(tokenizer.special.values(), "")
        self._marks |= {found: mark for name, mark in MARKS.items() if (found := tokenizer.token_id(name)) is not None}
        self._thought = ""  # The end of the reasoning, while its tag is open.
        self._answering = False

    def begin(self, prompt: Sequence[int]) -> None:
        """A prompt ends inside the answer's first message."""
        edges = (at for at in reversed(range(len(prompt))) if self._marks.get(prompt[at]) in (START, END))
        self._parser.read("".join(map(self._spell, prompt[next(edges, len(prompt)) :])))

    def _read(self, ids: Sequence[int], *, last: bool = False) -> str:
        writer, first = self.writer, len(self.writer.unread)
        marked = "".join(map(self._spell, ids)) + self._utf8.decode(b"", final=last)
        for piece in self._parser.read(marked, last=last):
            writer.add(piece)
        if last:
            writer.finish()
        writers = {"reasoning": self._think, "text": self._answer}
        text = "".join(writers[event.kind](event.text) for event in writer.unread[first:] if event.kind != "call")
        calls = [tagged(block.name, block.text) for block in writer.blocks if block.kind == "call"] if last else []
        return text + self._answer("\n".join(calls))

    def _spell(self, token: int) -> str:
        mark = self._marks.get(token)
        if mark is None:
            return self._utf8.decode(self._token_bytes(token))
        return self._utf8.decode(b"", final=True) + mark

    def _think(self, text: str) -> str:
        if self._answering or not text:
            return ""
        before, self._thought = self._thought, (self._thought + text)[1 - len(THINK.end) :]
        return ("" if before else THINK.begin) + (before + text).replace(THINK.end, _DEFUSED)[len(before) :]

    def _answer(self, text: str) -> str:
        if self._answering or not text:
            return text
        self._answering = True
        return f"{THINK.end}\n\n{text}" if self._thought else text
