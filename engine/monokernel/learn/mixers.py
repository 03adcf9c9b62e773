"""One decode step's mixer, of any kind, for many conversations at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..model.mixers import Attention, DeltaNet, LatentAttention
from ..model.spec import LayerSpec, ModelSpec
from ..reference.attention import gate_heads
from ..reference.cache import LayerCache, State, position_shape, stacked_states
from ..reference.delta_net import delta_net
from ..reference.latent import latent_heads, latent_values
from ..reference.norm import rms_norm
from ..reference.rope import RopeTables
from ..weights.base import Layer
from .attention import Step, attend_plainly, attend_turned, choose_attention


class Slots(NamedTuple):
    """A layer's part of every conversation."""

    cache: LayerCache  # As the reference's, with slots before the heads.
    rope: Tensor | None  # The whole table.


def empty_slots(spec: ModelSpec, count: int, length: int, device: torch.device, dtype: torch.dtype) -> list[Slots]:
    states = map(State, *stacked_states(spec, torch.zeros(count, spec.state_values, device=device)) or [(), ()])
    caches = (
        torch.zeros(shape[0], count, shape[1], length, shape[2], device=device, dtype=dtype) if shape else next(states)
        for shape in map(position_shape, spec.layers)
    )
    return list(map(Slots, caches, RopeTables(spec, length, device).rows(slice(None), length)))


class Mixers:
    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        attentions = (kind.mixer for kind in spec.kinds if isinstance(kind.mixer, Attention))
        choices = [choose_attention(mixer, device, dtype) for mixer in attentions]
        self._attend, self.note = max(choices, key=lambda choice: bool(choice[1]), default=(attend_plainly, None))

    def mix(
        self, spec: LayerSpec, layer: Layer, projected: Tensor, slots: Slots, positions: Tensor, shared: int
    ) -> Tensor:
        """As the reference's `mix_positions`, with a row for each slot. `shared` is as in `Step`."""
        mixer, (cache, rope) = spec.mixer, slots
        if isinstance(mixer, DeltaNet):
            assert isinstance(cache, State)
            for part in cache:  # A new conversation starts from nothing.
                part.masked_fill_((positions == 0).view(-1, *[1] * (part.ndim - 1)), 0)
            return delta_net(mixer, layer, spec.rms_eps, projected[:, None], cache)[:, 0]
        assert isinstance(cache, Tensor)
        assert rope is not None
        if isinstance(mixer, LatentAttention):
            queries, new = latent_heads(mixer, layer, projected, rope[positions])
            scaled, row = queries.transpose(0, 1) * mixer.score_scale, new[0, 0, :, None]
            return latent_values(mixer, layer, attend_turned(scaled, row, row, cache, positions))
        heads = _before_rope(spec, layer, projected)
        if mixer.rope.query_growth:
            heads[:, : mixer.heads] *= rope[positions, -1, :1, None]
            rope = rope[:, :-1].contiguous()
        return gate_heads(
            mixer, projected, self._attend(mixer, heads, cache, Step(positions, rope, shared), layer.sinks)
        )


def _before_rope(spec: LayerSpec, layer: Layer, projected: Tensor) -> Tensor:
    """The heads as `Attend` takes them, which scales the scores by head_dim ** -0.5."""
    mixer = spec.attention
    heads, first_value = projected.view(len(projected), -1, mixer.head_dim), mixer.heads + mixer.kv_heads
    if mixer.v_from_k:
        heads = torch.cat([heads[:, :first_value], heads[:, mixer.heads : first_value]], 1)
    heads = heads[:, : first_value + mixer.kv_heads]
    queries, keys, values = torch.split(heads, [mixer.heads, mixer.kv_heads, mixer.kv_heads], 1)
    if mixer.qk_norm:
        queries.copy_(rms_norm(queries, layer.q_norm, spec.rms_eps))
        keys.copy_(rms_norm(keys, layer.k_norm, spec.rms_eps))
    if mixer.v_norm:
        values.copy_(rms_norm(values, None, spec.rms_eps))
    if mixer.scale:
        queries *= mixer.scale * mixer.head_dim**0.5
    return heads
