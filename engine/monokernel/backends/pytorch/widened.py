"""Prefill for BF16 weights on a CPU that has no BF16 matrix instructions.

Decoding there is still fastest in BF16, since it waits on memory. Prefill waits on arithmetic, which is several times
faster in FP32, so it widens one layer at a time.
"""

import torch
from torch import Tensor

from ...reference.model import Model
from ...weights.base import Layer

_FEWEST_TOKENS = 16  # Below this, widening the weights takes longer than it saves.


def pays(model: Model, tokens: int) -> bool:
    emulated = model.head.is_cpu and model.head.dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()
    return emulated and tokens >= _FEWEST_TOKENS


class Widened(Model):
    """The same model, and not a copy of its weights."""

    def __init__(self, model: Model) -> None:
        vars(self).update(vars(model))

    def layer(self, index: int) -> Layer:
        return self.layers[index].widened()

    def fetch(self, layer: int, ids: list[int]) -> tuple[Tensor, Tensor]:
        gate_up, down = super().fetch(layer, ids)
        return gate_up.float(), down.float()
