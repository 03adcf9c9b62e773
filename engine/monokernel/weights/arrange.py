"""Turns a layer's tensors from the form in which its family stores them into the form of `Layer`."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..model.mixers import Attention, DeltaNet, LatentAttention
from ..model.spec import ModelSpec
from .base import Layer
from .formats.banded import Coded


def arrange(spec: ModelSpec, index: int, stored: Mapping[str, Tensor]) -> Layer:
    """`stored` has the keys of `Names.layer` and `Names.vectors`, and the biases."""
    parts, mixer = dict(stored), spec.layers[index].mixer
    for field, order in _row_orders(spec, index).items():
        parts |= {name: parts[name][order] for name in (field, f"{field}_bias") if name in parts}
    if spec.names.zero_centred_norms:
        parts |= {name: part + 1 for name, part in parts.items() if name.endswith("_norm") and name != "head_norm"}
    if isinstance(mixer, DeltaNet):
        parts["conv"], parts["decay_rate"] = parts["conv"][:, 0].T.contiguous(), parts["decay_rate"].exp()
    if isinstance(mixer, LatentAttention) and "kv_up" in parts:
        parts |= _absorbed(mixer, parts.pop("kv_up"))
    if "shared_gate" in parts:
        parts["router"] = torch.cat([parts["router"], parts.pop("shared_gate")])
    if "router_norm" in parts:
        parts["router_norm"] = parts["router_norm"] * spec.hidden**-0.5
    return Layer.without_matrices(parts)


def arrange_quantised(
    spec: ModelSpec, index: int, layer: Layer, stored: Mapping[str, Coded]
) -> tuple[Layer, dict[str, Coded]]:
    """The same for quantised matrices, beside a `layer` that is arranged already."""
    matrices, mixer = dict(stored), spec.layers[index].mixer
    for field, order in _row_orders(spec, index).items():
        if matrix := matrices.get(field):
            matrices[field] = matrix.take_rows(order)
    if isinstance(mixer, LatentAttention):
        layer = replace(layer, **_absorbed(mixer, matrices.pop("kv_up").dequantise()))
    return layer, matrices


def _absorbed(mixer: LatentAttention, kv_up: Tensor) -> dict[str, Tensor]:
    keys, values = torch.split(torch.unflatten(kv_up, 0, (mixer.heads, -1)), [mixer.plain_dim, mixer.value_dim], 1)
    return {"k_up": keys.mT.flatten(0, 1).contiguous(), "v_up": values.flatten(0, 1).contiguous()}


def _row_orders(spec: ModelSpec, index: int) -> dict[str, Tensor]:
    """For the fields whose rows move, the stored row that each one is."""
    mixer, names = spec.layers[index].mixer, spec.names
    if isinstance(mixer, DeltaNet):
        return {"qkv": _ungrouped(mixer)} if names.grouped_delta_net else {}
    if isinstance(mixer, LatentAttention):
        return _split_pairs(mixer) if names.interleaved_rope else {}
    moved = mixer.gated or names.rotary_dim or names.interleaved_rope
    return _attention_orders(mixer, names.rotary_dim or mixer.head_dim, names.interleaved_rope) if moved else {}


def _attention_orders(mixer: Attention, turned: int, interleaved: bool) -> dict[str, Tensor]:
    """Each half of a head gets one channel of each pair that turns. Stored, a head's gates follow its queries."""
    pairs, rest = torch.tensor_split(torch.arange(mixer.head_dim), [turned])
    low, high = (pairs[::2], pairs[1::2]) if interleaved else pairs.chunk(2)
    channels = torch.cat([low, rest[: len(rest) // 2], high, rest[len(rest) // 2 :]])
    heads = torch.arange(mixer.qkv_dim).view(-1, mixer.head_dim)
    own, keys, values = torch.split(heads, [(1 + mixer.gated) * mixer.heads, mixer.kv_heads, mixer.kv_heads])
    queries, gates = (own[::2], own[1::2]) if mixer.gated else (own, own[:0])
    rows = torch.cat([queries[:, channels], keys[:, channels], values, gates])
    return {"qkv": rows.flatten(), "q_norm": channels, "k_norm": channels}


def _split_pairs(mixer: LatentAttention) -> dict[str, Tensor]:
    def by_halves(rows: Tensor) -> Tensor:
        plain, turned = torch.tensor_split(rows, [-mixer.rope_dim], -1)
        return torch.cat([plain, turned[..., ::2], turned[..., 1::2]], -1).flatten()

    queries = by_halves(torch.arange(mixer.q_dim).view(mixer.heads, -1))
    first = torch.arange(mixer.q_rank) if mixer.q_rank else queries
    return {"qkv": torch.cat([first, len(first) + by_halves(torch.arange(mixer.cached_values))]), "q_up": queries}


def _ungrouped(net: DeltaNet) -> Tensor:
    """Stored, each key head has its queries, keys, values and gates together; and later its strengths and steps."""
    served = net.value_heads // net.key_heads
    wide, narrow = torch.tensor_split(torch.arange(net.qkv_dim), [net.conv_dim + net.out_dim])
    parts = torch.split(wide.view(net.key_heads, -1), [net.key_dim] * 2 + [served * net.value_dim] * 2, 1)
    return torch.cat([part.flatten() for part in (*parts, *narrow.view(net.key_heads, -1).chunk(2, 1))])
