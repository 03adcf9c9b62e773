"""Prefill for BF16 weights on a CPU that has no BF16 matrix instructions.

Decoding there is still fastest in BF16, since it waits on memory. Prefill waits on arithmetic, which is several times
faster in FP32, so it widens one layer at a time.
"""

from functools import partial

import torch
from torch import Tensor

from ...reference.experts import mix_experts
from ...reference.model import Model, add_attention, add_mlp, attend, before_attention
from ...weights.base import Layer

_FEWEST_TOKENS = 16  # Below this, widening the weights takes longer than it saves.


def pays(model: Model, tokens: int) -> bool:
    emulated = model.head.is_cpu and model.head.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()
    return emulated and tokens >= _FEWEST_TOKENS


def forward(model: Model, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
    """As `Model.forward`."""
    end = start + len(tokens)
    residual = model.embedding[tokens].float()
    for index, (spec, narrow, layer_cache) in enumerate(zip(model.spec.layers, model.layers, cache, strict=True)):
        layer = Layer(**{name: part.float() for name, part in vars(narrow).items() if part is not None})
        queries, new = before_attention(spec, layer, residual, model.rope[start:end])
        mixed = attend(queries, new, layer_cache[:, :, :end].float(), start, spec.attention.window, layer.sinks)
        layer_cache[:, :, start:end] = new
        mix = partial(mix_experts, spec.experts, layer, fetch=partial(_fetch, model, index)) if spec.experts else None
        residual = add_mlp(spec, layer, add_attention(layer, residual, mixed), mix)
    return residual


def _fetch(model: Model, layer: int, ids: list[int]) -> tuple[Tensor, Tensor]:
    gate_up, down = model.fetch(layer, ids)
    return gate_up.float(), down.float()
