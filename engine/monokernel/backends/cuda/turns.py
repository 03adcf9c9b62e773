"""Prefills prompts between the decode steps of running answers.

A prompt is cut into the same chunks whatever else runs, since a chunk's size changes its rounding. It is a chunk's
layers that are spread over slices of time.
"""

import math
import time
from collections.abc import Generator, Sequence
from functools import partial
from threading import Event

import numpy as np
import torch

from ..base import Tokens
from ..prefix_cache import Conversation, Key, PrefixCache
from .batch import Batch
from .drafter import PackedDrafter
from .prefill import Prefill

SLICE_SECONDS = 0.03  # From a running answer's last delivery until a prefill is to give way.
# Where steps are too slow for that, a slice still lasts as long as they did, within these bounds.
_LEAST_SECONDS, _MOST_SECONDS = 0.005, 0.25
_DECODE_SHARE = 1 / 3  # After a slice, the answers get this much of its time.


class _Deadline:
    """Implements `prefill.Stop`. The GPU is a layer behind the host, so it stops while two more would still fit."""

    def __init__(self, due: float, cancelled: Event) -> None:
        self._due, self._cancelled = due, cancelled
        self._asked_at: float | None = None

    def is_set(self) -> bool:
        before, now = self._asked_at, time.perf_counter()
        self._asked_at = now
        return self._cancelled.is_set() or (before is not None and now + 2 * (now - before) > self._due)


class PrefillTurns:
    """For one thread. A chunk has prefill's buffers until it is done, and prompts take turns by the chunk."""

    def __init__(self, prefill: Prefill, drafter: PackedDrafter | None, batch: Batch, cache: PrefixCache) -> None:
        self._prefill, self._drafter, self._batch, self._cache = prefill, drafter, batch, cache
        self._taken = False
        self._rest_until = self._ended_at = 0.0  # Of the latest slice.

    def run(
        self, own: Conversation, text: Sequence[int], key: Key, end: int, long_rope: bool, cancelled: Event
    ) -> Generator[Tokens, None, None]:
        """Adds `text` up to `end` to the conversation, unless cancelled. It yields whenever others are to advance."""
        first = len(own.tokens)
        ids = torch.from_numpy((~key if long_rope else key)[first:end].astype(np.int64)).to(own.caches[0].device)
        for start in range(first, end, self._prefill.chunk_tokens):
            if start > first:
                yield Tokens(prefilled=start)
            while self._taken and not cancelled.is_set():
                yield Tokens(prefilled=start)
            if cancelled.is_set():
                return
            chunk = ids[start - first :][: self._prefill.chunk_tokens]
            self._taken = True
            try:
                yield from self._chunk(own, text, chunk, long_rope, cancelled, last=start + len(chunk) == end)
            finally:
                self._taken = False
            if cancelled.is_set() and own.filled < start + len(chunk):
                return
            self._cache.share(own, key[: own.filled])

    def _chunk(
        self, own: Conversation, text: Sequence[int], ids: torch.Tensor, long_rope: bool, cancelled: Event, last: bool
    ) -> Generator[Tokens, None, None]:
        start, resume = own.filled, False
        own.filled, own.reached = start + len(ids), max(own.reached, start + len(ids))
        stops = [stop for stop in own.stops if start < stop <= own.filled]
        while not cancelled.is_set():
            others = self._batch.sequences
            if others and time.perf_counter() < self._rest_until:
                yield Tokens(prefilled=start)
                continue
            self._batch.pause()
            began = time.perf_counter()
            due = min((each.served_at for each in others), default=math.inf) + SLICE_SECONDS
            least = min(max(_LEAST_SECONDS, began - self._ended_at if resume else 0), _MOST_SECONDS)
            deadline = _Deadline(max(due, began + least), cancelled) if others else cancelled
            # The conversation may have moved since the last slice.
            snapshots = {stop: self._cache.snapshot_space(own, stop) for stop in stops}
            drafter, attached = self._drafter, own.attached
            read_taps = partial(drafter.prefill, text, attached) if drafter and attached is not None else None
            done = self._prefill.run(ids, own.caches, start, deadline, read_taps, snapshots, long_rope, resume)
            self._ended_at = time.perf_counter()
            if not (done and last):
                self._rest_until = self._ended_at + _DECODE_SHARE * (self._ended_at - began)
            if done:
                return
            resume = True
            if not cancelled.is_set():
                yield Tokens(prefilled=start)
        own.filled = start
