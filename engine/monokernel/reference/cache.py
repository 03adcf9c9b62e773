"""One conversation's cache, which is one tensor: the recurrent layers' states, then the other layers' positions.

Layers that cache the same shape form a stack, in their order. The tensor has the model's dtype, and FP32 states and FP8
codes are views of its bytes. kernels/attention/cache.cuh reads the same layout.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.kv import held_values, ring_positions, ringed_values, value_bytes
from ..model.mixers import Attention, DeltaNet
from ..model.spec import LayerSpec, ModelSpec
from .fp8_cache import FP8, narrow


class State(NamedTuple):
    """A delta net's, in FP32."""

    matrices: Tensor  # [value head, key channel, value channel]
    history: Tensor  # [position, channel]: the convolution's last inputs, oldest first.


PositionShape = tuple[int, int, int]  # What a position adds to a layer's cache: (keys, values), heads, channels.
LayerCache = Tensor | State  # The tensor is [(keys, values), head, slot, channel]. A latent serves as both.


class Run(NamedTuple):
    """Neighbours in a stack that keep the same positions."""

    shape: PositionShape
    ringed: bool
    layers: tuple[int, ...]


def cache_shape(spec: ModelSpec, context: int) -> tuple[int, ...]:
    """Where layers are alike and plain, [layer, (keys, values), head, position, channel]. Otherwise flat."""
    shapes = set(map(position_shape, spec.kinds))
    plain = not spec.kv_format and not 0 < ring_positions(spec) < context
    if plain and len(shapes) == 1 and (shape := shapes.pop()):
        return len(spec.layers), *shape[:2], context, shape[2]
    return (_flat_length(spec, context),)


def context_of(spec: ModelSpec, cache: Tensor) -> int:
    """The positions that it has space for."""
    if cache.ndim > 1:
        return cache.shape[-2]
    ring = ring_positions(spec)
    beyond = len(cache) - _flat_length(spec, ring)
    values = spec.cached_values - (beyond > 0) * ringed_values(spec)
    return ring + beyond // max(values * value_bytes(spec) // 2, 1)


def position_shape(layer: LayerSpec) -> PositionShape | None:
    """None for a recurrent layer."""
    if isinstance(mixer := layer.mixer, Attention):
        return 2, mixer.kv_heads, mixer.head_dim
    return None if isinstance(mixer, DeltaNet) else (1, 1, mixer.cached_values)


def runs(spec: ModelSpec) -> list[Run]:
    """In the order of memory, which has the stacks in order of first use."""
    shapes, has_rings = list(map(position_shape, spec.layers)), ring_positions(spec) > 0
    ringed = [has_rings and window > 0 for window in spec.windows]
    return [
        Run(shape, is_ringed, tuple(layers))
        for shape in filter(None, dict.fromkeys(shapes))
        for is_ringed, layers in groupby((n for n, own in enumerate(shapes) if own == shape), ringed.__getitem__)
    ]


def recurrent_state(spec: ModelSpec, cache: Tensor) -> Tensor:
    """A flat FP32 view of all layers' `State`s. It is zero before the first token."""
    return cache.view(-1)[: 2 * spec.state_values].view(torch.float32)[: spec.state_values]


def stacked_states(spec: ModelSpec, state: Tensor) -> State | None:
    """Views of a `recurrent_state`, or of rows of them, with the recurrent layers along a new first axis."""
    if not (nets := [layer.mixer for layer in spec.layers if isinstance(layer.mixer, DeltaNet)]):
        return None
    net = nets[0]
    shapes = (len(nets), net.value_heads, net.key_dim, net.value_dim), (len(nets), net.conv_width - 1, net.conv_dim)
    pairs = zip(torch.split(state, [prod(shape) for shape in shapes], -1), shapes, strict=True)
    return State(*(torch.unflatten(part, -1, shape).movedim(state.ndim - 1, 0) for part, shape in pairs))


def stacked_positions(spec: ModelSpec, cache: Tensor) -> dict[Run, Tensor]:
    """Views: [layer of the run, (keys, values), head, slot, channel]."""
    context, ring, rest = context_of(spec, cache), ring_positions(spec), cache.view(-1)[2 * spec.state_values :]
    rest, views = rest.view(FP8) if spec.kv_format else rest, {}
    for run in runs(spec):
        shape = len(run.layers), *run.shape[:2], min(context, ring) if run.ringed else context, run.shape[2]
        views[run], rest = rest[: prod(shape)].view(shape), rest[prod(shape) :]
    return views


def layer_caches(spec: ModelSpec, cache: Tensor) -> list[LayerCache]:
    """Views."""
    if cache.ndim > 1:
        return list(cache)
    return by_layer(spec, stacked_positions(spec, cache), stacked_states(spec, recurrent_state(spec, cache)))


def by_layer(spec: ModelSpec, positions: Mapping[Run, Tensor], states: State | None) -> list[LayerCache]:
    caches = {layer: own for run, views in positions.items() for layer, own in zip(run.layers, views, strict=True)}
    others: Iterator[State] = map(State, *states or ((), ()))
    return [caches[layer] if layer in caches else next(others) for layer in range(len(spec.layers))]


def copy_prefix(spec: ModelSpec, source: Tensor, target: Tensor, length: int) -> None:
    """The first `length` positions, and the recurrent state as it is, between caches of any two capacities.

    A position has the same slot in both, since a ring wraps only at its full size.
    """
    if source.ndim > 1 and target.ndim > 1:  # Making views would take far longer, before a first token.
        target[..., :length, :] = source[..., :length, :]
        return
    if spec.state_values:
        recurrent_state(spec, target).copy_(recurrent_state(spec, source))
    for own, other in zip(*(stacked_positions(spec, cache).values() for cache in (target, source)), strict=True):
        own[..., :length, :] = other[..., :length, :]


def as_stored(new: Tensor, cache: Tensor) -> Tensor:
    """Keys and values, rounded to the dtype of a layer's or a run's view."""
    return narrow(new) if cache.dtype == FP8 and new.dtype != FP8 else new.to(cache.dtype)


def write_positions(cache: Tensor, start: int, new: Tensor) -> None:
    """Into a layer's or a run's view. A ring keeps the last that it has space for."""
    slots, count = cache.shape[-2], new.shape[-2]
    if start + count <= slots and cache.dtype != FP8:
        cache[..., start : start + count, :] = new
        return
    done = max(0, count - slots)
    for part in _slots(cache, start + done, start + count):
        part.copy_(as_stored(new.narrow(-2, done, part.shape[-2]), cache))
        done += part.shape[-2]


def read_positions(cache: Tensor, first: int, end: int) -> Tensor:
    """A view, unless they pass the end of a ring."""
    parts = _slots(cache, first, end)
    return parts[0] if len(parts) == 1 else joined(parts)


def joined(parts: list[Tensor]) -> Tensor:
    """Positions in a row. As bytes, since not every device can join FP8."""
    return torch.cat([part.view(torch.uint8) for part in parts], -2).view(parts[0].dtype)


def _slots(cache: Tensor, first: int, end: int) -> list[Tensor]:
    slots = cache.shape[-2]
    if end - first > slots:
        raise IndexError(f"positions {first} to {end} do not fit a cache of {slots}")
    first, end = first % slots, first % slots + end - first
    return [cache[..., first:end, :]] if end <= slots else [cache[..., first:, :], cache[..., : end - slots, :]]


def _flat_length(spec: ModelSpec, context: int) -> int:
    """Where every layer has a ring, an unused element for each further position lets `context_of` tell."""
    unused = max(0, context - ring_positions(spec)) if 0 < ringed_values(spec) == spec.cached_values else 0
    return 2 * spec.state_values + held_values(spec, context) * value_bytes(spec) // 2 + unused
