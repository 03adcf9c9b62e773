"""A learned drafter's forward pass. It rounds like the target's: products take 16-bit inputs, and states are FP32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.drafter import DrafterSpec
from ..weights.drafter import DrafterWeights
from .attention import attend, split_heads
from .model import add_attention, add_mlp
from .norm import rms_norm
from .rope import rope_table


def cache_shape(spec: DrafterSpec, context: int) -> tuple[int, ...]:
    """As one layer of the target's: [(keys, values), head, position, channel]."""
    return (2, spec.layer.attention.kv_heads, context, spec.layer.attention.head_dim)


class Drafter:
    def __init__(self, weights: DrafterWeights, target_embedding: Tensor, context: int) -> None:
        """It runs on the embedding's device, and in its dtype."""
        self.spec = weights.spec
        self.weights = weights = weights.to(target_embedding.device, target_embedding.dtype)
        self.embedding = target_embedding if weights.embedding is None else weights.embedding
        self.rope = rope_table(self.spec.layer.attention.rope, context, target_embedding.device)

    def fuse(self, taps: Tensor) -> Tensor:
        """States [position, hidden], from the target's residuals [position, tap, target_hidden]."""
        weights, taps = self.weights, taps.float()
        if weights.tap_norm is not None:
            parts = taps if self.spec.tap_norm == "each" else taps.flatten(1)
            taps = F.rms_norm(parts, parts.shape[-1:], eps=self.spec.layer.rms_eps).flatten(1) * weights.tap_norm
        return F.linear(taps.flatten(1).to(weights.fc.dtype), weights.fc).float()

    def before_attention(self, states: Tensor, tokens: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """The residual, the queries, and the keys and values. A prompt needs no more than the last of these."""
        spec, weights = self.spec.layer, self.weights
        normed = rms_norm(states, weights.layer.attention_norm, spec.rms_eps)
        x = torch.cat([rms_norm(self.embedding[tokens], weights.embedding_norm, spec.rms_eps), normed], -1)
        projected = F.linear(x.to(weights.layer.qkv.dtype), weights.layer.qkv, weights.layer.qkv_bias)
        queries, new = split_heads(spec, weights.layer, projected, self.rope[start : start + len(tokens)])
        return normed if self.spec.norm_before_residual else states, queries, new

    def forward(self, states: Tensor, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """The outputs at positions from `start`, whose keys and values join `cache`. `tokens` are one ahead."""
        spec, layer = self.spec.layer, self.weights.layer
        residual, queries, new = self.before_attention(states, tokens, start)
        mixed = attend(queries.to(cache.dtype), new, cache, start, spec.attention.window).to(layer.out.dtype)
        return add_mlp(spec, layer, add_attention(spec, layer, residual, mixed))

    def next_states(self, outputs: Tensor) -> Tensor:
        return self._normed(outputs) if self.spec.feed_normed else outputs

    def logits(self, outputs: Tensor) -> Tensor:
        """For the tokens `weights.target_ids`."""
        head = self.weights.head
        return F.linear((self._normed(outputs) if self.spec.head_norm else outputs).to(head.dtype), head).float()

    def _normed(self, outputs: Tensor) -> Tensor:
        return rms_norm(outputs, self.weights.final_norm, self.spec.layer.rms_eps)
