"""Tells from a request which replica has the state that it needs: a stored response, or its prefix in the KV cache."""

import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from pydantic import BaseModel

from ..api.anthropic.options import without_billing
from ..api.core.body import parse
from ..api.core.errors import ApiError
from ..api.openai.responses.store import ID_PREFIX

_TAGGED_ID = re.compile(ID_PREFIX + "([0-9a-f]{4})")
_STORED_PATH = "/v1/responses/"
_BLOCK = 64  # The characters, or token ids, of a raw prompt that count as one turn.
_LAST_PREFIXES = 4  # Of each request, these are remembered: clients rewrite their last messages, and cursors move.
_REMEMBERED = 65_536


def id_tag(index: int) -> str:
    """A response's id names the replica that stores it, so the front has nothing to remember or to forget."""
    return f"{index:04x}"


@dataclass(frozen=True)
class Clues:
    owner: int | None = None  # The replica that stores the response that the request names.
    prefixes: Sequence[int] = ()  # A hash of the prompt up to the end of each turn.
    follow_up: bool = False  # A first turn may share a system prompt, but that is soon in every replica's cache.


class _Body(BaseModel):
    """Of any route. Whatever is wrong with it is for a replica to say."""

    previous_response_id: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    input: Any = None
    input_extra: Any = None
    input_prefix: Any = None
    prompt: Any = None


def read_clues(path: str, body: bytes) -> Clues:
    if path.startswith(_STORED_PATH + ID_PREFIX):
        return Clues(_owner(path.removeprefix(_STORED_PATH)))
    try:
        fields = parse(body, _Body)
    except ApiError:
        return Clues()
    if fields.previous_response_id is not None:
        return Clues(_owner(fields.previous_response_id))
    if not (conversation := fields.messages or fields.input):
        raw = _text(fields.input_extra) + _text(fields.input_prefix) or fields.prompt
        return Clues(None, _hashes(list(_blocks(raw))), follow_up=True)
    items = conversation if isinstance(conversation, list) else [{"role": "user", "content": conversation}]
    turns = [(str(item.get("role")), _text(item.get("content"))) for item in items if isinstance(item, dict)]
    answered = any(role not in ("system", "developer", "user") for role, _ in turns)
    return Clues(None, _hashes(turns, _text(fields.system or fields.instructions)), answered)


class Homes:
    """Which replica was last given each prefix."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, int] = OrderedDict()

    def find(self, prefixes: Sequence[int]) -> int | None:
        return next((self._homes[each] for each in reversed(prefixes) if each in self._homes), None)

    def remember(self, prefixes: Sequence[int], index: int) -> None:
        for prefix in prefixes[-_LAST_PREFIXES:]:
            self._homes[prefix] = index
            self._homes.move_to_end(prefix)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)


def _owner(response_id: object) -> int | None:
    tagged = _TAGGED_ID.match(str(response_id))
    return int(tagged[1], 16) if tagged else None


def _text(content: object) -> str:
    """The same for a string and for a list of parts, whose cache markers move from turn to turn."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(without_billing(text) for text in texts if isinstance(text, str))


def _blocks(prompt: object) -> Iterator[str]:
    """The whole ones. Of several prompts, the first one's."""
    match prompt:
        case [str() | list() as first, *_]:
            yield from _blocks(first)
        case str() | list():
            yield from (str(prompt[end - _BLOCK : end]) for end in range(_BLOCK, len(prompt) + 1, _BLOCK))


def _hashes(turns: Sequence[Hashable], opening: str = "") -> list[int]:
    return list(accumulate(turns, lambda earlier, turn: hash((earlier, turn)), initial=hash(opening)))[1:]
