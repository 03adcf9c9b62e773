"""The one buffer that holds every conversation's cache, each as an extent that can be resized and moved.

A cache is laid out for its capacity, so a new capacity moves every row of it. That is done in place, through a small
bounce buffer: one conversation may fill the whole arena.
"""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.drafter import DrafterSpec
from ..model.memory import MOST_SNAPSHOTS
from ..model.spec import ModelSpec
from ..reference import drafter as drafter_reference
from ..reference.cache import cache_shape, recurrent_state, stacked_positions
from .ngram.proposer import MAX_STEP_TOKENS

ALIGNMENT = 256  # Bytes.
BOUNCE_BYTES = 32 << 20  # On each device. It is part of `memory.working_bytes`.


@dataclass(eq=False)
class Extent:
    """One conversation's memory. Its tensors are views, which are replaced whenever it moves."""

    caches: list[Tensor] = field(default_factory=list)  # One for each rank.
    capacity: int = 0
    states: list[Tensor] = field(default_factory=list)  # For each rank, where the model has a recurrent state,
    saved_states: list[Tensor] = field(default_factory=list)  # and space for its snapshots: [snapshot, value].
    attached: Tensor | None = None  # A drafter's cache, on the first rank.
    filled: int = 0  # Only the positions before this survive a move.
    reached: int = 0  # The most positions ever written, by which a windowed layer has forgotten the earliest.
    offset: int | None = None  # None while it is not in the arena.
    held: int = 0  # Bytes of the arena.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    attached_shape: tuple[int, ...]
    cache_bytes: int
    saved_at: int
    attached_at: int
    size: int


class _Piece(NamedTuple):
    source: Tensor
    target: Tensor
    shift: int  # Its sign says whether it moves to higher addresses.


class Arrangement(NamedTuple):
    order: list[Extent]
    moves: dict[Extent, tuple[int, int]]  # The offset and capacity of each that changes, in that order.


class Arena:
    """Every rank's buffer is laid out alike. The device must be idle while anything here changes."""

    def __init__(
        self, spec: ModelSpec, devices: Sequence[torch.device], dtype: torch.dtype, drafter: DrafterSpec | None = None
    ) -> None:
        """It is empty until `allocate`."""
        self._spec, self._devices, self.dtype, self.drafter = spec, devices, dtype, drafter
        self._layouts: dict[int, _Layout] = {}
        self.buffers: list[Tensor] = []
        self._bounces: list[Tensor] = []
        self.extents: list[Extent] = []  # By address.
        self.total = self.free = 0  # Bytes, on each rank.

    def allocate(self, size: int, buffers: Sequence[Tensor] = ()) -> None:
        """`buffers` are those of an earlier arena, to use in place of new ones."""
        self.total = self.free = size = size // ALIGNMENT * ALIGNMENT
        self.buffers = list(buffers) or [_untouched(size, device) for device in self._devices]
        # Made now, since a move that ran out of memory half way would lose a running answer.
        self._bounces = [_untouched(min(size, BOUNCE_BYTES), device).view(torch.int32) for device in self._devices]

    def size(self, capacity: int) -> int:
        return self._layout(capacity).size

    def widest_gap(self) -> int:
        return max([end - start for start, end in self._gaps(self.extents)])

    def arrange(self, extent: Extent, capacity: int, trims: Mapping[Extent, int]) -> Arrangement:
        """How to give this capacity to an extent that is new, parked or in the arena, and those in `trims` to others.

        All must fit together. Others move only if no gap is large enough, and then no further than they must.
        """
        others, size = [each for each in self.extents if each is not extent], self.size(capacity)
        gaps = self._gaps(others)
        index = min([index for index, (start, end) in enumerate(gaps) if end - start >= size], default=None)
        if index is not None and not trims:
            moves = {extent: (gaps[index][0], capacity)}
            others.insert(index, extent)
        else:
            start = extent.offset
            if start is None:
                index = max(range(len(gaps)), key=lambda index: gaps[index][1] - gaps[index][0])
                start = gaps[index][0]
            else:
                index = self.extents.index(extent)
            others.insert(index, extent)
            moves = self._pushed(others, {**trims, extent: capacity}, start)
        return Arrangement(others, moves)

    def place(self, arrangement: Arrangement) -> None:
        self._move(arrangement.moves)
        self.extents, self.free = arrangement.order, self.total - sum([each.held for each in arrangement.order])

    def remove(self, extent: Extent) -> None:
        if extent.offset is not None:
            self.extents.remove(extent)
            self.free += extent.held
        vars(extent).update(vars(Extent()))

    def park(self, extent: Extent) -> None:
        """Moves it to the host's memory, until it is placed again."""
        spaces = [_untouched(extent.held, torch.device("cpu")) for _ in self.buffers]
        parked = self._views(spaces, 0, extent.capacity)
        for rank, bounce in enumerate(self._bounces):
            for piece in self._pieces(extent, parked, rank):
                _bounce(piece, bounce)
        self.extents.remove(extent)
        self.free += extent.held
        _assign(extent, parked, None)

    def _gaps(self, extents: Sequence[Extent]) -> list[tuple[int, int]]:
        """The one before each of these, and the one after the last."""
        starts = [0, *[(each.offset or 0) + each.held for each in extents]]
        return list(zip(starts, [*[each.offset or 0 for each in extents], self.total], strict=True))

    def _pushed(self, order: list[Extent], resized: Mapping[Extent, int], start: int) -> dict[Extent, tuple[int, int]]:
        """`start` stands for the offset of one that has none."""
        capacities = [resized.get(each, each.capacity) for each in order]
        offsets, edge = [], 0
        for each, capacity in zip(order, capacities, strict=True):
            offsets.append(max(edge, start if each.offset is None else each.offset))
            edge = offsets[-1] + self.size(capacity)
        edge = self.total
        for index in reversed(range(len(order))):
            edge = offsets[index] = min(offsets[index], edge - self.size(capacities[index]))
        assert edge >= 0, "they don't fit"
        places = zip(order, zip(offsets, capacities, strict=True), strict=True)
        return {each: place for each, place in places if place != (each.offset, each.capacity)}

    def _move(self, moves: Mapping[Extent, tuple[int, int]]) -> None:
        """`moves` are in order of address, before and after.

        So a piece that moves down can overlap only lower ones that do too, and one that moves up only higher ones.
        """
        targets = {extent: self._views(self.buffers, *place) for extent, place in moves.items()}
        staying = [extent for extent in moves if extent.offset is not None]
        for rank, bounce in enumerate(self._bounces if staying else ()):
            pieces = [piece for extent in staying for piece in self._pieces(extent, targets[extent], rank)]
            for piece in pieces:
                if piece.shift < 0:
                    _bounce(piece, bounce)
            for piece in reversed(pieces):
                if piece.shift > 0:
                    _bounce(piece, bounce)
        for extent in staying:
            _assign(extent, targets.pop(extent), moves[extent][0])
        for extent, target in targets.items():  # Last, since its place may have been another's.
            for rank, bounce in enumerate(self._bounces if extent.caches else ()):
                for piece in self._pieces(extent, target, rank):
                    _bounce(piece, bounce)
            _assign(extent, target, moves[extent][0])
        for extent in moves:
            if extent.attached is not None:  # A drafter skips some positions, and must find numbers there.
                extent.attached[..., extent.filled :, :] = 0

    def _pieces(self, source: Extent, target: Extent, rank: int) -> Iterator[_Piece]:
        """In order of address. Each fits the bounce buffer, and all of its rows move the same way."""
        most = len(self._bounces[rank])
        for old, new in zip(*(self._parts(each, source.filled, rank) for each in (source, target)), strict=True):
            count, slots, words = old.shape
            shift, growth = new.data_ptr() - old.data_ptr(), 4 * (new.stride(0) - old.stride(0))
            height, width = max(1, most // max(1, slots * words)), most // words
            shifts, first = (shift + row * growth for row in range(count)), 0
            for way, alike in groupby(shifts, lambda each: (each > 0) - (each < 0)):
                end = first + len(list(alike))
                for row in range(first, end, height):
                    for slot in range(0, slots, width):
                        where = slice(row, min(row + height, end)), slice(slot, slot + width)
                        yield _Piece(old[where], new[where], way)
                first = end

    def _parts(self, extent: Extent, length: int, rank: int) -> list[Tensor]:
        """What holds its first `length` positions, in order of address, as words: [row, slot, word]."""
        stacks = list(stacked_positions(self._spec, extent.caches[rank]).values())
        parts = [stack.flatten(0, -3)[:, :length] for stack in stacks]
        if extent.states:
            parts = [extent.states[rank][None, :, None], *parts, extent.saved_states[rank][..., None]]
        if extent.attached is not None and not rank:
            parts.append(extent.attached.flatten(0, -3)[:, :length])
        return [part.view(torch.int32) for part in parts]

    def _views(self, buffers: Sequence[Tensor], offset: int, capacity: int) -> Extent:
        layout, spec = self._layout(capacity), self._spec
        caches = [each[offset : offset + layout.cache_bytes].view(self.dtype).view(layout.shape) for each in buffers]
        views = Extent(caches, capacity, held=layout.size)
        if spec.state_values:
            views.states = [recurrent_state(spec, cache) for cache in caches]
            saved = (each[offset + layout.saved_at :][: 4 * MOST_SNAPSHOTS * spec.state_values] for each in buffers)
            views.saved_states = [each.view(torch.float32).view(MOST_SNAPSHOTS, -1) for each in saved]
        if self.drafter:
            rest = buffers[0][offset + layout.attached_at : offset + layout.size].view(self.dtype)
            views.attached = rest[: math.prod(layout.attached_shape)].view(layout.attached_shape)
        return views

    def _layout(self, capacity: int) -> _Layout:
        if capacity not in self._layouts:
            self._layouts[capacity] = self._lay_out(capacity)
        return self._layouts[capacity]

    def _lay_out(self, capacity: int) -> _Layout:
        shape, itemsize = cache_shape(self._spec, capacity), self.dtype.itemsize
        # A chain of drafts may pass the end.
        attached = drafter_reference.cache_shape(self.drafter, capacity + MAX_STEP_TOKENS) if self.drafter else (0,)
        saved_at = _aligned(cache_bytes := math.prod(shape) * itemsize)
        attached_at = saved_at + _aligned(4 * MOST_SNAPSHOTS * self._spec.state_values)
        size = attached_at + _aligned(math.prod(attached) * itemsize)
        return _Layout(shape, attached, cache_bytes, saved_at, attached_at, size)


def _assign(extent: Extent, views: Extent, offset: int | None) -> None:
    extent.caches, extent.states, extent.saved_states = views.caches, views.states, views.saved_states
    extent.attached, extent.capacity, extent.offset = views.attached, views.capacity, offset
    extent.held = 0 if offset is None else views.held


def _bounce(piece: _Piece, bounce: Tensor) -> None:
    piece.target.copy_(bounce[: piece.source.numel()].view(piece.source.shape).copy_(piece.source))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _untouched(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(size, device=device, dtype=torch.uint8)
    # Anonymous pages take no memory until written, so a long context costs only what is used.
    try:
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    except OSError as error:
        raise MemoryError(str(error)) from None
