"""A learned drafter's forward pass. It rounds like the target's: products take 16-bit inputs, and states are FP32."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.drafter import DrafterSpec
from ..weights.drafter import DrafterWeights
from .cache import position_shape
from .experts import mix_experts
from .model import add_attention, add_mlp, attend_heads, make_heads, project
from .norm import rms_norm
from .rope import rope_table

SHARPNESS = 1 / 0.6  # Times a drafter's scores, their softmax is near each one's chance of being the model's choice.
NOISE_SHARE = 0.8  # Of the model's Gumbel noise, that it adds to its own flatter scores.


def cache_shape(spec: DrafterSpec, context: int) -> tuple[int, ...]:
    """As one layer of the target's: [(keys, values), head, position, channel]."""
    shape = position_shape(spec.layer)
    assert shape
    return *shape[:2], context, shape[2]


class Drafter:
    def __init__(self, weights: DrafterWeights, target_embedding: Tensor, context: int) -> None:
        """It runs on the embedding's device, and in its dtype."""
        self.spec = weights.spec
        self.weights = weights = weights.to(target_embedding.device, target_embedding.dtype)
        self.embedding = target_embedding if weights.embedding is None else weights.embedding
        assert self.spec.layer.rope
        self.rope = rope_table(self.spec.layer.rope, context, target_embedding.device)

    def fuse(self, taps: Tensor) -> Tensor:
        """States [position, hidden], from the target's residuals [position, tap, target_hidden]."""
        weights, taps = self.weights, taps.float()
        if weights.tap_norm is not None:
            parts = taps if self.spec.tap_norm == "each" else taps.flatten(1)
            taps = F.rms_norm(parts, parts.shape[-1:], eps=self.spec.layer.rms_eps).flatten(1) * weights.tap_norm
        return taps if self.spec.mtp else F.linear(taps.flatten(1).to(weights.fc.dtype), weights.fc).float()

    def before_attention(self, states: Tensor, tokens: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """The residual, the queries, and the keys and values. A prompt needs no more than the last of these."""
        residual, projected = self._project(states, tokens)
        return residual, *make_heads(self.spec.layer, self.weights.layer, projected, self.rope[start:][: len(tokens)])

    def forward(self, states: Tensor, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """The outputs at positions from `start`, whose keys and values join `cache`. `tokens` are one ahead."""
        spec, layer = self.spec.layer, self.weights.layer
        residual, projected = self._project(states, tokens)
        queries, new = make_heads(spec, layer, projected, self.rope[start:][: len(tokens)])
        mixed = attend_heads(spec, layer, projected, queries.to(cache.dtype), new, cache, start).to(layer.out.dtype)
        experts = partial(mix_experts, spec.experts, layer, fetch=self._fetch) if spec.experts else None
        return add_mlp(spec, layer, add_attention(spec, layer, residual, mixed), experts)

    def _project(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and the rows that "qkv" makes."""
        weights, layer, eps = self.weights, self.weights.layer, self.spec.layer.rms_eps
        normed = rms_norm(states, weights.state_norm if self.spec.mtp else layer.attention_norm, eps)
        x = torch.cat([rms_norm(self.embedding[tokens], weights.embedding_norm, eps), normed], -1).to(layer.qkv.dtype)
        if self.spec.mtp:
            residual = F.linear(x, weights.fc).float()
            return residual, project(self.spec.layer, layer, residual)
        return normed if self.spec.norm_before_residual else states, F.linear(x, layer.qkv, layer.qkv_bias)

    def _fetch(self, ids: list[int]) -> tuple[Tensor, Tensor]:
        assert self.weights.experts
        expert = self.weights.experts.expert(0, ids[0], self.embedding.device, self.embedding.dtype)
        return expert["gate_up"][None], expert["down"][None]

    def next_states(self, outputs: Tensor) -> Tensor:
        return self._normed(outputs) if self.spec.feed_normed else outputs

    def logits(self, outputs: Tensor) -> Tensor:
        """For the tokens `weights.target_ids`."""
        head = self.weights.head
        return F.linear((self._normed(outputs) if self.spec.head_norm else outputs).to(head.dtype), head).float()

    def _normed(self, outputs: Tensor) -> Tensor:
        return rms_norm(outputs, self.weights.final_norm, self.spec.layer.rms_eps)
