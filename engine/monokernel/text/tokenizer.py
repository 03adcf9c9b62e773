"""tokenizer.json: text to ids, and each id to the bytes that it stands for."""

import json
import re
import secrets
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import Any

import tokenizers

from ..errors import ModelError, RequestError
from ..model.config import fetch_again, parse_object, read_text

_REMEMBERED_CHARACTERS = 2_000_000
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


def well_formed(text: str) -> str:
    """Lone surrogates, left by clients that cut a string inside an emoji, become U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Tokenizer:
    def __init__(self, path: Path, structural: Container[str] = ()) -> None:
        """`structural` tokens are never taken as special, whatever the file says."""
        source = read_text(path)
        description = parse_object(source, path)
        try:
            for entry in description.get("added_tokens", ()):
                if entry["special"] and entry["content"] in structural:
                    entry["special"] = False
                    source = json.dumps(description)
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{path} is not a valid tokenizer ({error}); {fetch_again(path)}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self._decoders = set(_decoder_kinds(description.get("decoder")))
        self.size: int = max(self._inner.get_vocab().values(), default=-1) + 1

        added = self._inner.get_added_tokens_decoder()
        self.special: dict[str, int] = {token.content: id_ for id_, token in added.items() if token.special}
        self._special_pattern = _any_of(self.special)
        self._stripping = {token.content for token in added.values() if token.rstrip}  # They take the space after them.
        spellings = "\n".join(token.content for token in added.values())
        # The library cuts text at these tokens before anything else, so text may be cut before one at no cost.
        self._boundary = _any_of(
            token.content
            for token in added.values()
            if token.special
            and not (token.lstrip or token.single_word or token.normalized)
            and spellings.count(token.content) == 1
        )
        self._mark = secrets.token_hex(12)
        self._bytes: dict[int, bytes] = {}
        self._remembered: OrderedDict[str, list[int]] = OrderedDict()
        self._remembered_characters = 0
        self._lock = Lock()

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(well_formed(token))
        return found

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a text of its own accord: a BOS, or nothing."""
        probe = self._inner.encode("a")
        mask = probe.special_tokens_mask
        return list(probe.ids[: mask.index(0) if 0 in mask else len(mask)])

    def as_text(self, text: str) -> str:
        """Marks the special tokens that `text` happens to spell, so that `encode` takes them as ordinary text."""
        return self._special_pattern.sub(lambda match: match[0][0] + self._mark + match[0][1:], text)

    def encode(self, text: str, limit: int) -> tuple[list[int], bool]:
        """The ids, and whether they are all of them: work stops early on a text far beyond `limit` tokens."""
        text, length = well_formed(text), 8 * limit + 1024
        while length < len(text):
            ids = self._encode_all([text[:length]])[0]
            if len(ids) > limit + 64:  # The margin covers a word that the cut broke into more tokens.
                return ids, False
            length *= 4

        # A conversation comes back with each turn, so its messages' ids are remembered.
        edges = [0, *(match.start() for match in self._boundary.finditer(text)), len(text)]
        pieces = [text[start:end] for start, end in pairwise(edges) if end > start]
        with self._lock:
            known = {piece: self._remembered[piece] for piece in pieces if piece in self._remembered}
        new = list(set(pieces) - known.keys())
        known.update(zip(new, self._encode_all(new), strict=True))
        self._remember(known)
        ids = []
        for piece in pieces:
            ids += known[piece]
        return ids, True

    def prepare(self) -> None:
        """Builds now what the first text that spells a special token would have to."""
        _ = self._literal

    def encode_fragment(self, text: str) -> list[int]:
        """The ids of a few words, with nothing remembered; none if they can't be encoded."""
        try:
            return _run(self._inner, [text])[0]
        except RequestError:
            return []

    def token_bytes(self, token_id: int) -> bytes:
        """As the token reads in the middle of a text. An id that the tokenizer lacks reads as nothing."""
        if not 0 <= token_id < self.size:
            return b""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(self._inner.id_to_token(token_id) or "")
        return self._bytes[token_id]

    def _spell(self, token: str) -> bytes:
        if "ByteLevel" in self._decoders:
            return bytes(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else token.encode()
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders drop the space that opens a text, so the token is decoded after another.
        decoder = self._inner.decoder
        text: str = decoder.decode(["a", token]) if decoder else f"a {token}"
        return text[1:].encode() if token else b""

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        plain = iter(_run(self._inner, [text for text in texts if self._mark not in text]))
        return [self._encode_marked(text) if self._mark in text else next(plain) for text in texts]

    def _encode_marked(self, text: str) -> list[int]:
        first, *rest = self._special_pattern.split(text)
        texts = [
            run.lstrip() if name in self._stripping else run for name, run in zip(rest[::2], rest[1::2], strict=True)
        ]
        # The mark is a token to `_literal`. It stands in for each real special token, so spacing rules still apply.
        runs = [first.replace(self._mark, ""), *(self._mark + run.replace(self._mark, "") for run in texts)]
        ids, *later = _run(self._literal, runs)
        for special, run in zip(rest[::2], later, strict=True):
            ids += [self.special[special], *run[1:]]
        return ids

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = tokenizers.Tokenizer.from_str(self._inner.to_str())
        literal.encode_special_tokens = True
        literal.add_tokens([tokenizers.AddedToken(self._mark, normalized=False)])
        return literal

    def _remember(self, pieces: dict[str, list[int]]) -> None:
        with self._lock:
            for piece, ids in pieces.items():
                if self._remembered.pop(piece, None) is None:
                    self._remembered_characters += len(piece)
                self._remembered[piece] = ids
            while self._remembered_characters > _REMEMBERED_CHARACTERS:
                self._remembered_characters -= len(self._remembered.popitem(last=False)[0])


def _run(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    """The batch call releases the GIL, so a long prompt does not hold up the answer that is streaming."""
    try:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    except Exception as error:  # Such as a character outside a vocabulary that has no unknown token.
        raise RequestError(f"The model's tokenizer can't encode this prompt: {error}", "prompt") from None


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _decoder_kinds(decoder: Any) -> Iterator[str]:
    if decoder:
        yield decoder.get("type")
        for step in decoder.get("decoders", ()):
            yield from _decoder_kinds(step)
