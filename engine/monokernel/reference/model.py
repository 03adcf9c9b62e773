"""The forward pass. It rounds where the kernel does: products take 16-bit inputs, and the residual stays FP32."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import BackendError
from ..model.features import features
from ..model.spec import LayerSpec, ModelSpec, Rope
from ..options import Progress
from ..weights.base import Layer, Weights
from .activation import activate
from .experts import mix_experts

Taps = dict[int, Tensor | None]  # Residuals [token, hidden], by the layer that they come out of.


def rope_table(rope: Rope, context: int, device: torch.device) -> Tensor:
    """[position, pair, (cos, sin)] in FP32."""
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    angles = torch.outer(torch.arange(context, dtype=torch.float32, device=device), frequencies)
    return torch.stack([angles.cos(), angles.sin()], -1) * rope.scale


def cache_shape(spec: ModelSpec, context: int) -> tuple[int, ...]:
    """One conversation's KV cache: [layer, (keys, values), head, position, channel]."""
    return (len(spec.layers), 2, spec.attention.kv_heads, context, spec.attention.head_dim)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def before_attention(spec: LayerSpec, layer: Layer, residual: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [head, token, channel], and keys and values [2, head, token, channel], for these rows of `rope`."""
    return project_heads(spec, layer, rms_norm(residual, layer.attention_norm, spec.rms_eps), rope)


def project_heads(spec: LayerSpec, layer: Layer, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """As `before_attention`, for rows that are normalised already."""
    mixer = spec.attention
    heads = F.linear(x.to(layer.qkv.dtype), layer.qkv, layer.qkv_bias).view(len(x), -1, mixer.head_dim).transpose(0, 1)
    turned = heads[: mixer.heads + mixer.kv_heads]  # Queries and keys.
    qk = turned.float()
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = torch.split(qk, [mixer.heads, mixer.kv_heads])
        qk = torch.cat([rms_norm(q, layer.q_norm, spec.rms_eps), rms_norm(k, layer.k_norm, spec.rms_eps)])
    (low, high), (cos, sin) = qk.chunk(2, -1), rope.unbind(-1)
    turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
    return heads[: mixer.heads], torch.unflatten(heads[mixer.heads :], 0, (2, -1))


def attend(queries: Tensor, new: Tensor, cache: Tensor, start: int, window: int, sinks: Tensor | None = None) -> Tensor:
    """Append `new` to a layer's cache at position `start`, and attend. Returns [token, head, channel]."""
    count = queries.shape[1]
    end, first = start + count, max(0, start + 1 - window) if window else 0
    cache[:, :, start:end] = new
    keys, values = cache[:, None, :, first:end]
    if cache.is_cuda and cache.element_size() == 2 and torch.backends.cuda.is_flash_attention_available():
        mixed, mass = _flash(queries[None], keys, values, window)
        return mixed if sinks is None else _drain(mixed, mass, sinks)
    slides = 0 < window < end - first
    mask = None
    if count > 1 and (slides or start > 0 or sinks is not None):
        own = torch.arange(start, end, device=cache.device)
        behind = own[:, None] - torch.arange(first, end, device=cache.device)
        mask = (behind >= 0) & (behind < (window or end))
    if count == 1:  # The queries that share a KV head go in as one block, which the CPU multiplies far faster.
        grouped = queries.reshape(1, keys.shape[1], -1, queries.shape[-1])
        mixed = F.scaled_dot_product_attention(grouped, keys, values).reshape(1, len(queries), -1)
    else:
        causal = mask is None
        mixed = F.scaled_dot_product_attention(queries[None], keys, values, mask, is_causal=causal, enable_gqa=True)
        mixed = mixed[0].transpose(0, 1)
    return mixed if sinks is None else _drain(mixed, _mass(queries, keys[0], mask), sinks)


def _mass(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    """The log-sum-exp of the scores, [head, token]. A KV head at a time, since they grow with the context."""
    masses = []
    for group, own in zip(queries.chunk(len(keys)), keys, strict=True):
        scores = (group.float() * queries.shape[-1] ** -0.5) @ own.float().T
        masses.append((scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).logsumexp(-1))
    return torch.cat(masses)


def _drain(mixed: Tensor, mass: Tensor, sinks: Tensor) -> Tensor:
    """A sink takes its share of the softmax, and adds nothing."""
    return (mixed * torch.sigmoid(mass.T - sinks)[..., None]).to(mixed.dtype)


def _flash(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Attention, and its `_mass`.

    The public call can't give FlashAttention an offset or a window, and may pick cuDNN, which plans every shape.
    """
    q, k, v = (part.transpose(1, 2) for part in (queries, keys, values))
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    mixed, mass, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, **reach
    )
    return mixed[0], mass[0]


def add_attention(layer: Layer, residual: Tensor, mixed: Tensor) -> Tensor:
    return residual + F.linear(mixed.flatten(1), layer.out, layer.out_bias)


def add_mlp(spec: LayerSpec, layer: Layer, residual: Tensor, mix: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """A routed layer needs `mix`, which gives what its experts add for the normalised rows."""
    x = rms_norm(residual, layer.mlp_norm, spec.rms_eps).to(layer.out.dtype)
    if layer.router is not None:
        assert mix is not None
        return residual + mix(x)
    inner = activate(spec.ffn, F.linear(x, layer.gate_up, layer.gate_up_bias))
    return residual + F.linear(inner, layer.down, layer.down_bias)


class Model:
    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype, context: int, progress: Progress | None = None
    ) -> None:
        self.spec = spec = weights.spec
        if missing := features(spec):
            raise BackendError(f"The pytorch backend lacks {', '.join(missing)}")
        self.embedding = weights.embedding(device, dtype)
        self.head = self.embedding if spec.tied else weights.head(device, dtype)
        self.final_norm = weights.final_norm(device, dtype)
        self.rope = rope_table(spec.attention.rope, context, device)
        self.layers: list[Layer] = []
        self.experts: list[list[dict[str, Tensor]]] = []
        for index, layer in enumerate(spec.layers):
            self.layers.append(weights.layer(index, device, dtype))
            count = layer.experts.count if layer.experts else 0
            self.experts.append([weights.expert(index, each, device, dtype) for each in range(count)])
            if progress:
                progress("Loading weights", index + 1, len(spec.layers))

    def forward(
        self, tokens: Tensor, cache: Tensor, start: int, routed: Tensor | None = None, taps: Taps | None = None
    ) -> Tensor:
        """The last layer's residual for tokens at positions from `start`, whose keys and values join `cache`.

        `routed` [layer, expert] gains the routers' choices, and `taps` the outputs of the layers that it names.
        """
        residual, rope = self.embedding[tokens].float(), self.rope[start : start + len(tokens)]
        for index, (spec, layer) in enumerate(zip(self.spec.layers, self.layers, strict=True)):
            queries, new = before_attention(spec, layer, residual, rope)
            mixed = attend(queries, new, cache[index], start, spec.attention.window, layer.sinks)
            residual = add_attention(layer, residual, mixed)
            tally = None if routed is None else routed[index]
            fetch = partial(self.fetch, index)
            mix = partial(mix_experts, spec.experts, layer, fetch=fetch, tally=tally) if spec.experts else None
            residual = add_mlp(spec, layer, residual, mix)
            if taps is not None and index in taps:
                taps[index] = residual
        return residual

    def fetch(self, layer: int, ids: list[int]) -> tuple[Tensor, Tensor]:
        """A layer's `Fetch`, for one expert at a time."""
        (index,) = ids
        expert = self.experts[layer][index]
        return expert["gate_up"][None], expert["down"][None]

    def logits(self, residual: Tensor) -> Tensor:
        return F.linear(rms_norm(residual, self.final_norm, self.spec.rms_eps).to(self.head.dtype), self.head).float()
