"""KV caches for several conversations, so that a resent prompt is prefilled only where it is new.

A recurrent state can't be cut back to an earlier position as keys and values can, so a slot also keeps snapshots of it.
"""

import math
import mmap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, pairwise
from operator import ne
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.memory import MOST_SNAPSHOTS
from ..model.spec import ModelSpec
from ..reference.cache import cache_shape, recurrent_state, stacked_positions

MAX_SLOTS = 4
# A template that drops an answer's reasoning also drops the tokens that opened it, at the end of its prompt.
_REWRITTEN = 8
_WORTH_A_STOP = 64  # Tokens saved. A stop costs the prefill one more pass over the weights.


class _Snapshot(NamedTuple):
    state: Tensor  # Never written again, so slots may share it.
    lasting: bool


@dataclass(eq=False)
class _Slot:
    tensor: Tensor
    tokens: tuple[int, ...] = ()
    prompt_length: int = 0  # The tokens after these are an answer.
    dirty: bool = False  # Claimed and never committed: a failed request may have left NaN behind.
    attached: Tensor | None = None
    snapshots: dict[int, _Snapshot] = field(default_factory=dict)  # By how many tokens the state has passed.
    resumable: bool = False  # Its recurrent state has passed just its tokens.
    stops: tuple[int, ...] = ()
    branched: bool = False  # Its prompt did not simply go on from an earlier conversation.


class PrefixCache:
    def __init__(self, spec: ModelSpec, context: int, slots: int, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = spec
        # Least recently used first.
        self._slots = [_Slot(_zeros(cache_shape(spec, context), device, dtype)) for _ in range(slots)]

    @property
    def tensors(self) -> list[Tensor]:
        """Every slot's tensor. Their addresses never change."""
        return [slot.tensor for slot in self._slots]

    def attach(self, shape: tuple[int, ...]) -> None:
        """Gives each slot a second cache, for a drafter, with positions on the same axis. Call it while none is busy.

        Earlier conversations are forgotten, since the new cache has nothing of them.
        """
        for slot in self._slots:
            slot.tokens, slot.prompt_length, slot.snapshots = (), 0, {}
            slot.attached = None  # Frees an earlier one first.
            slot.attached = _zeros(shape, slot.tensor.device, slot.tensor.dtype)

    def attached(self, tensor: Tensor) -> Tensor | None:
        return self._slot_of(tensor).attached

    @torch.inference_mode()
    def claim(self, prompt: Sequence[int], reuse: bool, busy: Collection[Tensor] = ()) -> tuple[Tensor, int]:
        """A slot's tensor, and how many of the prompt's positions it holds. The last is always left to compute.

        The tensors of running requests are `busy`: they may be copied from, and not taken.
        """
        free = [each for each in self._slots if not any(each.tensor is tensor for tensor in busy)]
        slot = source = free[0]
        shared = 0

        def continues(length: int, other: _Slot) -> bool:
            return length >= other.prompt_length and other in free

        def usable(length: int, other: _Slot) -> int:
            length = min(length, len(prompt) - 1)
            if not self._spec.state_values:
                return length
            ends = [*other.snapshots, *([len(other.tokens)] if other.resumable else [])]
            return max((end for end in ends if end <= length), default=0)

        if reuse:
            matches = [(_shared_length(each.tokens, prompt), each) for each in reversed(self._slots)]
            # Of equal matches, prefer a slot that this prompt continues: that needs no copy and evicts nothing.
            shared, source = max(matches, key=lambda match: (usable(*match), match[0], continues(*match)))
            if shared and continues(shared, source):
                slot = source
        valid = usable(shared, source)
        if self._spec.state_values:
            self._restore(slot, source, valid)
            # Where this prompt left the other, and where the next may leave this one.
            last = len(prompt) - _REWRITTEN
            slot.stops = (shared,) * (valid + _WORTH_A_STOP <= shared < last) + (last,) * (valid < last)
            slot.branched = not 0 < shared == valid == len(source.tokens)
        for cache, origin in zip(self._by_position(slot), self._by_position(source), strict=True):
            if slot is not source:
                cache[..., :valid, :] = origin[..., :valid, :]
            if slot.dirty:
                cache[..., valid:, :] = 0
        slot.tokens, slot.prompt_length, slot.dirty = tuple(prompt[:valid]), len(prompt), True
        slot.resumable = False
        self._slots.remove(slot)
        self._slots.append(slot)
        return slot.tensor, valid

    def stops(self, tensor: Tensor) -> tuple[int, ...]:
        """The lengths at which a claimed slot's prefill must pause for `snapshot`. Only a recurrent model has any."""
        return self._slot_of(tensor).stops

    def snapshot(self, tensor: Tensor, length: int, state: Tensor | None = None) -> None:
        """Its recurrent state has just passed this many tokens, or `state` is a copy from when it had.

        A run of tool calls only extends its prompts, until the user's next message rewrites them all from the first.
        So that first snapshot outlasts the others. Among equals, the one that saves the fewest tokens goes.
        """
        slot = self._slot_of(tensor)
        if len(kept := slot.snapshots) >= MOST_SNAPSHOTS:
            gaps = {end: end - start for start, end in pairwise([0, *sorted(kept)])}
            del kept[min(kept, key=lambda end: (kept[end].lasting, gaps[end]))]
        kept[length] = _Snapshot(recurrent_state(self._spec, tensor).clone() if state is None else state, slot.branched)

    def share(self, tensor: Tensor, tokens: Sequence[int]) -> None:
        """A claimed slot holds at least these tokens' keys and values, which others may copy while it is busy."""
        self._slot_of(tensor).tokens = tuple(tokens)

    def commit(self, tensor: Tensor, tokens: Sequence[int]) -> None:
        """A claimed slot now holds exactly these tokens' keys and values. After a failure, don't commit.

        Its recurrent state must have passed just these tokens. If it has gone further, `share` them instead.
        """
        slot = self._slot_of(tensor)
        slot.tokens, slot.prompt_length, slot.dirty = tuple(tokens), min(slot.prompt_length, len(tokens)), False
        slot.resumable = True

    def _restore(self, slot: _Slot, source: _Slot, length: int) -> None:
        state = recurrent_state(self._spec, slot.tensor)
        if not length:
            state.zero_()
        elif length in source.snapshots:
            state.copy_(source.snapshots[length].state)
        elif slot is not source:
            state.copy_(recurrent_state(self._spec, source.tensor))
        slot.snapshots = {end: snapshot for end, snapshot in source.snapshots.items() if end <= length}

    def _by_position(self, slot: _Slot) -> list[Tensor]:
        """Its caches, with positions on the last axis but one."""
        own = list(stacked_positions(self._spec, slot.tensor).values())
        return own if slot.attached is None else [*own, slot.attached]

    def _slot_of(self, tensor: Tensor) -> _Slot:
        return next(slot for slot in self._slots if slot.tensor is tensor)


def cache_key(tokens: Sequence[int], long: bool) -> Sequence[int]:
    """Under LongRoPE a long text and a short one have no keys in common."""
    return [~token for token in tokens] if long else tokens


def slots_that_fit(spec: ModelSpec, context: int, device: torch.device, dtype: torch.dtype) -> int:
    """At least one; more only within half of the GPU memory that is free now."""
    if device.type != "cuda":
        return MAX_SLOTS
    free, _ = torch.cuda.mem_get_info(device)
    each = math.prod(cache_shape(spec, context)) * dtype.itemsize + MOST_SNAPSHOTS * 4 * spec.state_values
    return max(1, min(MAX_SLOTS, free // 2 // each))


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def _zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, device=device, dtype=dtype)
    # Anonymous pages read as zero and take no memory until written, so a long context costs only what is used.
    try:
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(str(error)) from None
    return torch.frombuffer(pages, dtype=dtype).view(shape)
