"""Quantises any model's weights as they are loaded."""

from dataclasses import replace

import torch
from torch import Tensor

from .formats import fp8, int4
from .formats.matrix import Quantised
from .spec import Format
from .weights import MATRICES, Layer, QuantisedWeights, Weights


def quantise(weights: Weights, format: Format) -> QuantisedWeights:
    """The layers in `format`, and the LM head in FP8."""
    return _AtLoad(weights, format)


class _AtLoad(QuantisedWeights):
    def __init__(self, source: Weights, format: Format) -> None:
        self._source = source
        self.spec = replace(source.spec, layer_format=format, head_format="fp8", tied=False)

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._source.embedding(device, dtype)

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._source.final_norm(device, dtype)

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        layer = self._source.layer(index, device, dtype)
        method = fp8.quantise if self.spec.layer_format == "fp8" else int4.quantise
        return Layer.without_matrices(layer.vectors()), {name: method(getattr(layer, name)) for name in MATRICES}

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        return fp8.quantise(self._source.head(device, dtype))
