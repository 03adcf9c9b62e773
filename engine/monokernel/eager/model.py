"""The forward pass. It rounds where the kernel does: products take 16-bit inputs, and the residual stays FP32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Progress
from ..spec import ModelSpec
from ..weights import Layer, Weights


def rope_table(spec: ModelSpec, context: int, device: torch.device) -> Tensor:
    """[position, pair, (cos, sin)] in FP32."""
    frequencies = torch.tensor(spec.rope.frequencies, dtype=torch.float32, device=device)
    angles = torch.outer(torch.arange(context, dtype=torch.float32, device=device), frequencies)
    return torch.stack([angles.cos(), angles.sin()], -1) * spec.rope.scale


def cache_shape(spec: ModelSpec, context: int) -> tuple[int, ...]:
    """One conversation's KV cache: [layer, (keys, values), head, position, channel]."""
    return (spec.layers, 2, spec.kv_heads, context, spec.head_dim)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def before_attention(spec: ModelSpec, layer: Layer, residual: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [head, token, channel], and keys and values [2, head, token, channel], for these rows of `rope`."""
    x = rms_norm(residual, layer.attention_norm, spec.rms_eps).to(layer.qkv.dtype)
    heads = F.linear(x, layer.qkv, layer.qkv_bias).view(len(x), -1, spec.head_dim).transpose(0, 1)
    turned = heads[: spec.heads + spec.kv_heads]  # Queries and keys.
    qk = turned.float()
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = torch.split(qk, [spec.heads, spec.kv_heads])
        qk = torch.cat([rms_norm(q, layer.q_norm, spec.rms_eps), rms_norm(k, layer.k_norm, spec.rms_eps)])
    (low, high), (cos, sin) = qk.chunk(2, -1), rope.unbind(-1)
    turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
    return heads[: spec.heads], torch.unflatten(heads[spec.heads :], 0, (2, -1))


def attend(queries: Tensor, new: Tensor, cache: Tensor, start: int, window: int) -> Tensor:
    """Append `new` to a layer's cache at position `start`, and attend. Returns [token, head, channel]."""
    count = queries.shape[1]
    end, first = start + count, max(0, start + 1 - window) if window else 0
    cache[:, :, start:end] = new
    keys, values = cache[:, None, :, first:end]
    if cache.is_cuda and cache.element_size() == 2 and torch.backends.cuda.is_flash_attention_available():
        return _flash(queries[None], keys, values, window)
    if count == 1:  # The queries that share a KV head go in as one block, which the CPU multiplies far faster.
        grouped = queries.reshape(1, keys.shape[1], -1, queries.shape[-1])
        return F.scaled_dot_product_attention(grouped, keys, values).reshape(1, len(queries), -1)
    slides = 0 < window < end - first
    mask = None
    if slides or start > 0:
        own = torch.arange(start, end, device=cache.device)
        behind = own[:, None] - torch.arange(first, end, device=cache.device)
        mask = (behind >= 0) & (behind < (window or end))
    causal = mask is None
    mixed = F.scaled_dot_product_attention(queries[None], keys, values, mask, is_causal=causal, enable_gqa=True)
    return mixed[0].transpose(0, 1)


def _flash(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
    """The public call can't give FlashAttention an offset or a window, and may pick cuDNN, which plans every shape."""
    q, k, v = (part.transpose(1, 2) for part in (queries, keys, values))
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, **reach
    )[0]
    return mixed[0]


def after_attention(spec: ModelSpec, layer: Layer, residual: Tensor, mixed: Tensor) -> Tensor:
    residual = residual + F.linear(mixed.flatten(1), layer.out, layer.out_bias)
    x = rms_norm(residual, layer.mlp_norm, spec.rms_eps).to(layer.gate_up.dtype)
    gate, up = F.linear(x, layer.gate_up, layer.gate_up_bias).chunk(2, -1)
    return residual + F.linear(F.silu(gate) * up, layer.down, layer.down_bias)


class Model:
    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype, context: int, progress: Progress | None = None
    ) -> None:
        self.spec = spec = weights.spec
        self.embedding = weights.embedding(device, dtype)
        self.head = self.embedding if spec.tied else weights.head(device, dtype)
        self.final_norm = weights.final_norm(device, dtype)
        self.rope = rope_table(spec, context, device)
        self.layers: list[Layer] = []
        for index in range(spec.layers):
            self.layers.append(weights.layer(index, device, dtype))
            if progress:
                progress("Loading weights", index + 1, spec.layers)

    def forward(self, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """The last layer's residual for tokens at positions from `start`, whose keys and values join `cache`."""
        residual, rope = self.embedding[tokens].float(), self.rope[start : start + len(tokens)]
        for layer, layer_cache, window in zip(self.layers, cache, self.spec.windows, strict=True):
            queries, new = before_attention(self.spec, layer, residual, rope)
            residual = after_attention(self.spec, layer, residual, attend(queries, new, layer_cache, start, window))
        return residual

    def logits(self, residual: Tensor) -> Tensor:
        return F.linear(rms_norm(residual, self.final_norm, self.spec.rms_eps).to(self.head.dtype), self.head).float()
