"""One conversation's cache, which is one tensor: the recurrent layers' states, then the other layers' positions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.mixers import Attention, DeltaNet
from ..model.spec import LayerSpec, ModelSpec


class State(NamedTuple):
    """A delta net's, in FP32."""

    matrices: Tensor  # [value head, key channel, value channel]
    history: Tensor  # [position, channel]: the convolution's last inputs, oldest first.


PositionShape = tuple[int, int, int]  # What a position adds to a layer's cache: (keys, values), heads, channels.
LayerCache = Tensor | State  # The tensor is [(keys, values), head, position, channel]. A latent serves as both.


def cache_shape(spec: ModelSpec, context: int) -> tuple[int, ...]:
    """Where the layers' caches are alike, [layer, (keys, values), head, position, channel]. Otherwise it is flat."""
    shapes = set(map(position_shape, spec.kinds))
    if len(shapes) == 1 and (shape := shapes.pop()):
        return len(spec.layers), *shape[:2], context, shape[2]
    return (2 * spec.state_values + spec.cached_values * context,)  # An FP32 value takes two of 16 bits.


def position_shape(layer: LayerSpec) -> PositionShape | None:
    """None for a recurrent layer."""
    if isinstance(mixer := layer.mixer, Attention):
        return 2, mixer.kv_heads, mixer.head_dim
    return None if isinstance(mixer, DeltaNet) else (1, 1, mixer.cached_values)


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


def stacked_positions(spec: ModelSpec, cache: Tensor) -> dict[PositionShape, Tensor]:
    """A view for each shape, in order of first use: [layer of that shape, (keys, values), head, position, channel]."""
    counts = Counter(filter(None, map(position_shape, spec.layers)))
    rest = cache.view(-1)[2 * spec.state_values :]
    context = context_of(spec, cache)
    parts = torch.split(rest, [count * prod(shape) * context for shape, count in counts.items()] or [0])
    return {
        shape: part.view(counts[shape], *shape[:2], context, -1) for shape, part in zip(counts, parts, strict=False)
    }


def layer_caches(spec: ModelSpec, cache: Tensor) -> list[LayerCache]:
    """Views."""
    if cache.ndim > 1:
        return list(cache)
    return by_layer(spec, stacked_positions(spec, cache), stacked_states(spec, recurrent_state(spec, cache)))


def by_layer(spec: ModelSpec, positions: Mapping[PositionShape, Tensor], states: State | None) -> list[LayerCache]:
    each: dict[PositionShape | None, Iterator[LayerCache]] = {shape: iter(own) for shape, own in positions.items()}
    if states:
        each[None] = map(State, *states)
    return [next(each[position_shape(layer)]) for layer in spec.layers]


def context_of(spec: ModelSpec, cache: Tensor) -> int:
    """The positions that it has space for."""
    return cache.shape[-2] if cache.ndim > 1 else (len(cache) - 2 * spec.state_values) // max(spec.cached_values, 1)


def copy_prefix(spec: ModelSpec, source: Tensor, target: Tensor, length: int) -> None:
    """The first `length` positions, and the recurrent state as it is, between caches of any two capacities."""
    if spec.state_values:
        recurrent_state(spec, target).copy_(recurrent_state(spec, source))
    for own, other in zip(*(stacked_positions(spec, cache).values() for cache in (target, source)), strict=True):
        own[..., :length, :] = other[..., :length, :]
