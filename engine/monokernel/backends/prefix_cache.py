"""Which tokens each cache in the pool holds, so that a resent prompt is prefilled only where it is new.

Keys and values can be cut back to any position. A recurrent state can't, so a conversation keeps snapshots of it. A
windowed layer's ring can be cut back only so far, so a prefix that two conversations share gets a cache of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..model.kv import earliest_cut
from ..model.memory import MOST_SNAPSHOTS
from ..model.spec import ModelSpec
from ..reference.cache import copy_prefix
from .pool import Pool, Tenant

# A template that drops an answer's reasoning also drops the tokens that opened it, at the end of its prompt.
_REWRITTEN = 8
WORTHWHILE = 64  # The tokens that a stop in a prefill, or a wait for another's, must save.

Key = NDArray[np.int32]
_EMPTY: Key = np.zeros(0, np.int32)


class _Snapshot(NamedTuple):
    row: int  # Of `saved_states`.
    lasting: bool


@dataclass(eq=False)
class Conversation(Tenant):
    tokens: Key = field(default_factory=lambda: _EMPTY)  # Others may copy these, also while it runs.
    coming: Key | None = None  # Its prompt, until that is prefilled.
    prompt_length: int = 0  # The tokens after these are an answer.
    snapshots: dict[int, _Snapshot] = field(default_factory=dict)  # By how many tokens the state has passed.
    resumable: bool = False  # Its recurrent state has passed just its tokens.
    stops: tuple[int, ...] = ()  # The lengths at which its prefill is to fill `snapshot_space`.
    branched: bool = False  # Its prompt did not simply go on from an earlier conversation.
    fork: int = 0  # A length that it shares with a conversation whose rings had moved on.
    common: bool = False  # It is such a shared prefix, and no prompt continues it in place.


@dataclass(eq=False)
class Claim:
    """A request's wish for a cache."""

    prompt: Key
    reuse: bool
    stalled: bool = False  # It waits for memory.
    conversation: Conversation | None = None
    cached: int = 0  # Positions of the prompt that the conversation came with. The last is always left to compute.


class _Match(NamedTuple):
    usable: int
    shared: int
    continues: bool  # Taking the source itself needs no copy and loses nothing.
    source: Conversation | None


class PrefixCache:
    def __init__(self, spec: ModelSpec, pool: Pool[Conversation]) -> None:
        self._spec, self.pool = spec, pool
        self._waiting: list[Claim] = []

    @contextmanager
    def claim(self, prompt: Key, reuse: bool) -> Iterator[Claim]:
        """A place in the line for `admit`. Afterwards the cache keeps what was last given to `share` or `commit`."""
        self._waiting.append(claim := Claim(prompt, reuse))
        try:
            yield claim
        finally:
            if claim in self._waiting:
                self._waiting.remove(claim)
            if own := claim.conversation:
                own.filled, own.coming, own.stops, own.fork = len(own.tokens), None, (), 0
                own.prompt_length = min(own.prompt_length, own.filled)
                own.snapshots = {end: each for end, each in own.snapshots.items() if end <= own.filled}
                self.pool.release(own)

    def admit(self, claim: Claim) -> Conversation | None:
        """None while it must wait: for memory, or for another's prefill of the same tokens."""
        pool, prompt, own = self.pool, claim.prompt, Conversation()
        earlier = self._waiting[: self._waiting.index(claim)]
        if any(each.stalled for each in pool.running) or any(each.stalled for each in earlier):
            return None
        others = [each for each in (*pool.idle, *pool.running) if claim.reuse and each.offset is not None]
        lengths = {each: _shared_length(each.tokens, prompt) for each in reversed(others)}
        if any(each.coming is not None for each in others) and self._awaits(prompt, self._match(prompt, lengths)):
            claim.stalled = False
            return None
        claim.stalled = not pool.fits_when_paused(own, len(prompt))
        if claim.stalled:
            return None
        valid, shared, continues, source = self._match(prompt, lengths)
        branched = not (source and 0 < shared == valid == len(source.tokens))
        if source and valid and (continues or source in pool.victims(own, len(prompt))):
            own = source
        elif source and valid and source.common:
            pool.release(source)
        self._waiting.remove(claim)
        pool.start(own)
        claim.conversation, claim.cached = own, valid
        self._fill(own, source if valid else None, valid, len(prompt))
        own.tokens, own.coming, own.prompt_length = prompt[:valid], prompt, len(prompt)
        own.resumable, own.common, own.branched = False, False, branched
        # Where this prompt left the other, and where the next may leave this one.
        if self._spec.state_values:
            last = len(prompt) - _REWRITTEN
            own.stops = (shared,) * (valid + WORTHWHILE <= shared < last) + (last,) * (valid < last)
        elif valid + WORTHWHILE <= shared < len(prompt):
            own.fork = shared
        return own

    def snapshot_space(self, own: Conversation, length: int) -> list[Tensor]:
        """For each rank, where to put the recurrent state that has passed this many tokens, before they are shared.

        A run of tool calls only extends its prompts, until the user's next message rewrites them all from the first.
        So that first snapshot outlasts the others. Among equals, the one that saves the fewest tokens goes.
        """
        if length not in (kept := own.snapshots):
            if len(kept) >= MOST_SNAPSHOTS:
                gaps = {end: end - start for start, end in pairwise([0, *sorted(kept)])}
                del kept[min(kept, key=lambda end: (end in own.stops, kept[end].lasting, gaps[end]))]
            row = min(set(range(MOST_SNAPSHOTS)) - {each.row for each in kept.values()})
            kept[length] = _Snapshot(row, own.branched)
        return [saved[kept[length].row] for saved in own.saved_states]

    def share(self, own: Conversation, tokens: Key) -> None:
        """It holds at least these tokens' keys and values. While it has a `fork`, the device must be idle."""
        own.tokens = tokens
        if 0 < own.fork <= len(tokens):
            self._keep_apart(own, own.fork)

    def commit(self, own: Conversation, tokens: Key) -> None:
        """Its request has ended, and any recurrent state has passed just these tokens."""
        own.tokens, own.resumable = tokens, True

    @contextmanager
    def scratch(self, least: int, wanted: int) -> Iterator[list[Tensor]]:
        """Each rank's zeroed cache of at least `least` positions, for measurements. Nothing may be running."""
        self.pool.start(own := Conversation())
        try:
            self.pool.provide(own, least, wanted)
            yield [cache.zero_() for cache in own.caches]
        finally:
            self.pool.release(own)

    def _match(self, prompt: Key, lengths: dict[Conversation, int]) -> _Match:
        """The best, and of equals the first. Its `shared` is the longest of all, usable or not."""
        best = _Match(0, 0, False, None)
        for other, shared in lengths.items():
            continues = shared >= other.prompt_length and not (other.running or other.common)
            if shared and (most := min(shared, len(prompt) - 1), shared, continues) > best[:3]:
                match = _Match(self._usable(other, most), shared, continues, other)
                best = match if match[:3] > best[:3] else best
        return best._replace(shared=max(lengths.values(), default=0))

    def _usable(self, other: Conversation, length: int) -> int:
        if self._spec.state_values:
            ends = [*other.snapshots, *([len(other.tokens)] if other.resumable else [])]
            length = max((end for end in ends if end <= length), default=0)
        return length if length >= earliest_cut(self._spec, other.reached) else 0

    def _awaits(self, prompt: Key, match: _Match) -> bool:
        """Whether another's prefill is yet to come to more of this prompt. It is asked to stop there, if need be."""
        for other in self.pool.running:
            if other.coming is None:
                continue
            length = min(_shared_length(other.coming, prompt), len(other.coming) - 1, len(prompt) - 1)
            if length < match.usable + WORTHWHILE:
                continue
            if self._spec.state_values:
                near = any(0 <= length - stop < WORTHWHILE for stop in other.stops)
                if other.filled < length and not near and len(other.stops) < MOST_SNAPSHOTS - 1:
                    other.stops += (length,)
                length = max((stop for stop in other.stops if stop <= length), default=0)
            if length > len(other.tokens) and length >= match.usable + WORTHWHILE:
                return True
        return False

    def _fill(self, own: Conversation, source: Conversation | None, length: int, positions: int) -> None:
        """Gives it space for `positions`, with the first `length` of the source's in it."""
        if own is source:
            own.filled, own.tokens = length, own.tokens[:length]
        self.pool.provide(own, positions, keep=source)
        if source is None:
            for state in own.states:
                state.zero_()
            return
        kept = {end: each for end, each in source.snapshots.items() if end <= length}
        if own is not source:
            for origin, cache in zip(source.caches, own.caches, strict=True):
                copy_prefix(self._spec, origin, cache, length)
            if own.attached is not None and source.attached is not None:
                own.attached[..., :length, :] = source.attached[..., :length, :]
            for origin, saved in zip(source.saved_states, own.saved_states, strict=True):
                for each in kept.values():
                    saved[each.row] = origin[each.row]
        elif own.attached is not None and not own.resumable:  # A request that failed may have left NaN there.
            own.attached[..., length:, :] = 0
        if length in kept:
            for state, saved in zip(own.states, own.saved_states, strict=True):
                state.copy_(saved[kept[length].row])
        own.filled, own.reached, own.snapshots = length, source.reached, kept

    def _keep_apart(self, own: Conversation, length: int) -> None:
        own.fork, common = 0, Conversation(tokens=own.tokens[:length], common=True)
        if self._usable(own, length) and self.pool.fits(common, length):
            self.pool.start(common)
            try:
                self._fill(common, own, length, length)
            finally:
                self.pool.release(common)


def cache_key(tokens: Sequence[int], long: bool) -> Key:
    """Under LongRoPE a long text and a short one have no keys in common."""
    key = np.array(tokens, np.int32)
    return ~key if long else key


def _shared_length(first: Key, second: Key) -> int:
    if not (length := min(len(first), len(second))):
        return 0
    differs = first[:length] != second[:length]
    place = int(differs.argmax())
    return place if differs[place] else length
