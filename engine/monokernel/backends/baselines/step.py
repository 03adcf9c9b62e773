"""One whole decode step on fixed buffers, which is what a CUDA graph needs."""

import torch
from torch import Tensor

from ...reference.model import Model
from . import stages
from .sampler import GraphSampler, Mode


def buckets(context: int) -> list[int]:
    """The lengths that attention runs over. Past the first few, each is at most half as long again as the last."""
    lengths = [2 * stages.SPAN_STEP]  # torch.compile treats a size of 1 as a constant.
    while lengths[-1] < context:
        reach = min(lengths[-1] * 3 // 2, context)
        lengths.append(max(reach - reach % stages.SPAN_STEP, lengths[-1] + stages.SPAN_STEP))
    return lengths


class Step:
    def __init__(self, model: Model, context: int) -> None:
        self._model, device = model, model.embedding.device
        self.lengths = buckets(context)
        # With room to spare, no bucket is the whole cache, which the compiler would take for a case of its own.
        spec, mixer = model.spec, model.spec.attention  # Windowed layers keep every position too.
        shape = len(spec.layers), 2, mixer.kv_heads, self.lengths[-1] + stages.SPAN_STEP, mixer.head_dim
        self.cache = torch.zeros(shape, dtype=model.embedding.dtype, device=device)
        self.sampler = GraphSampler(model.spec.vocab, device)
        self._spans = {length: torch.empty(length // stages.SPAN_STEP, device=device) for length in self.lengths}
        for span in self._spans.values():
            torch._dynamo.maybe_mark_dynamic(span, 0)

    def __call__(self, length: int, mode: Mode) -> Tensor:
        """Feed the sampler's token through the model, replace it with the next, and return the logits."""
        model, position = self._model, self.sampler.position
        eps = model.spec.rms_eps
        residual = stages.embed(model.embedding, self.sampler.token)
        for layer, cache, window in zip(model.layers, self.cache, model.spec.windows, strict=True):
            qkv = stages.project(layer.qkv, layer.qkv_bias, residual, layer.attention_norm, eps)
            norms = None if layer.q_norm is None or layer.k_norm is None else (layer.q_norm, layer.k_norm)
            queries = stages.rotate_and_store(qkv, norms, eps, model.rope, position, cache)
            mixed, _ = stages.attend(queries, cache, self._spans[length], position, window)
            residual = stages.add_product(residual, layer.out, layer.out_bias, mixed)
            gated = stages.gate(layer.gate_up, layer.gate_up_bias, residual, layer.mlp_norm, eps)
            residual = stages.add_product(residual, layer.down, layer.down_bias, gated)
        logits = stages.head(model.head, stages.normalise(residual, model.final_norm, eps))
        self.sampler.advance(logits, mode)
        return logits
