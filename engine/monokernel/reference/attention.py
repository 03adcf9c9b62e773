"""Softmax attention over a KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.kv import WIDENED_VALUES
from ..model.spec import Attention, LayerSpec
from ..weights.base import Layer
from .cache import as_stored, joined, read_positions, write_positions
from .fp8_cache import FP8, widen
from .norm import rms_norm
from .rope import rotate

_WIDEST_FLASH_HEAD = 256


def split_heads(spec: LayerSpec, layer: Layer, projected: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [head, token, channel], and keys and values [2, head, token, channel], in place of "qkv"'s rows."""
    mixer = spec.attention
    heads, first_value = (
        projected.view(len(projected), -1, mixer.head_dim).transpose(0, 1),
        mixer.heads + mixer.kv_heads,
    )
    if mixer.v_from_k:
        heads = torch.cat([heads[:first_value], heads[mixer.heads : first_value]])
    turned, new = heads[:first_value], torch.unflatten(heads[mixer.heads : first_value + mixer.kv_heads], 0, (2, -1))
    qk = turned
    if mixer.qk_norm:
        q, k = torch.split(qk.float(), [mixer.heads, mixer.kv_heads])
        qk = torch.cat([rms_norm(q, layer.q_norm, spec.rms_eps), rms_norm(k, layer.k_norm, spec.rms_eps)])
    qk = rotate(qk, rope)
    if mixer.rope.query_growth:
        qk[: mixer.heads] *= rope[:, -1, :1]
    if mixer.centred_pairs:
        assert layer.qkv_bias is not None
        biases = layer.qkv_bias[mixer.q_dim :][: mixer.kv_dim].view(mixer.kv_heads, 1, 2, -1)
        keys = torch.unflatten(qk[mixer.heads :], -1, (2, -1))
        keys[..., -mixer.centred_pairs :] -= biases[..., -mixer.centred_pairs :]
    turned.copy_(qk)
    if mixer.v_norm:
        new[1] = rms_norm(new[1], None, spec.rms_eps)
    return heads[: mixer.heads], new


def gate_heads(mixer: Attention, projected: Tensor, attended: Tensor) -> Tensor:
    """What "out" reads, from the heads' outputs [token, head, channel]."""
    attended = attended.flatten(1)
    return (attended * projected[:, -mixer.q_dim :].float().sigmoid()).to(attended.dtype) if mixer.gated else attended


def attend(
    queries: Tensor,
    new: Tensor,
    cache: Tensor,
    start: int,
    window: int,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Append `new` to a layer's cache at position `start`, and attend in the queries' dtype: [token, head, channel]."""
    end, first = start + queries.shape[1], max(0, start + 1 - window) if window else 0
    if end > cache.shape[2] and not window:
        raise IndexError(f"position {end - 1} does not fit a cache of {cache.shape[2]}")
    if end - first <= cache.shape[2]:
        write_positions(cache, start, new)
        seen = read_positions(cache, first, end)
    else:  # The last of them take the ring's slots that the first must still see.
        seen = joined([read_positions(cache, first, start), as_stored(new, cache).contiguous()])
        write_positions(cache, start, new)
    if seen.dtype != FP8:
        if seen.dtype != queries.dtype:
            seen = seen.to(queries.dtype)
            seen[:, :, start - first :] = new
        return _attend_to(queries, seen, start, window, sinks, scale)
    kv_heads, mixed = seen.shape[1], []
    step, group = max(1, WIDENED_VALUES // seen[:, 0].numel()), len(queries) // kv_heads
    for head in range(0, kv_heads, step):
        own, widened = slice(head * group, (head + step) * group), widen(seen[:, head : head + step], queries.dtype)
        mixed.append(_attend_to(queries[own], widened, start, window, None if sinks is None else sinks[own], scale))
        del widened  # Before the next is made.
    return mixed[0] if len(mixed) == 1 else torch.cat(mixed, 1)


def _attend_to(
    queries: Tensor, seen: Tensor, start: int, window: int, sinks: Tensor | None, scale: float | None
) -> Tensor:
    """`seen` is [(keys, values), head, position, channel], and ends with the queries' own positions."""
    count, wide = queries.shape[1], queries.shape[2] > _WIDEST_FLASH_HEAD
    end, first = start + count, start + count - seen.shape[2]
    keys, values = seen[0, None], seen[-1, None]
    if seen.is_cuda and seen.element_size() == 2 and torch.backends.cuda.is_flash_attention_available() and not wide:
        mixed, mass = _flash(queries[None], keys, values, window, scale)
        return mixed if sinks is None else _drain(mixed, mass, sinks)
    slides = 0 < window < end - first
    mask = None
    if count > 1 and (slides or start > 0 or sinks is not None):
        own = torch.arange(start, end, device=seen.device)
        behind = own[:, None] - torch.arange(first, end, device=seen.device)
        mask = (behind >= 0) & (behind < (window or end))
    if count == 1:  # The queries that share a KV head go in as one block, which the CPU multiplies far faster.
        grouped = queries.reshape(1, keys.shape[1], -1, queries.shape[-1])
        mixed = F.scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(1, len(queries), -1)
    elif wide:  # On a GPU, grouped heads of this size would have all their scores in memory at once.
        grouped = torch.unflatten(queries, 0, (keys.shape[1], -1))
        k, v = (part[0, :, None].expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
        mixed = F.scaled_dot_product_attention(grouped, k, v, mask, is_causal=mask is None, scale=scale)
        mixed = mixed.flatten(0, 1).transpose(0, 1)
    else:
        mixed = F.scaled_dot_product_attention(
            queries[None], keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        mixed = mixed[0].transpose(0, 1)
    return mixed if sinks is None else _drain(mixed, _mass(queries, keys[0], mask, scale), sinks)


def _mass(queries: Tensor, keys: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """The log-sum-exp of the scores, [head, token]. A KV head at a time, since they grow with the context."""
    masses = []
    for group, own in zip(queries.chunk(len(keys)), keys, strict=True):
        scores = (group.float() * (scale or queries.shape[-1] ** -0.5)) @ own.float().T
        masses.append((scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).logsumexp(-1))
    return torch.cat(masses)


def _drain(mixed: Tensor, mass: Tensor, sinks: Tensor) -> Tensor:
    """A sink takes its share of the softmax, and adds nothing."""
    return (mixed * torch.sigmoid(mass.T - sinks)[..., None]).to(mixed.dtype)


def _flash(queries: Tensor, keys: Tensor, values: Tensor, window: int, scale: float | None) -> tuple[Tensor, Tensor]:
    """Attention, and its `_mass`.

    The public call can't give FlashAttention an offset or a window, and may pick cuDNN, which plans every shape.
    """
    q, k, v = (part.transpose(1, 2) for part in (queries, keys, values))
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    mixed, mass, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, scale=scale, **reach
    )
    return mixed[0], mass[0]
