"""Quantises any model's weights as they are loaded."""

from collections.abc import Mapping

import torch

from ..errors import ModelError, RequestError
from ..model.precision import option_for, quantised_spec
from ..model.spec import OF_EXPERTS, Format
from ..options import WEIGHT_FORMATS
from ..weights.base import Layer, PartlyQuantised, QuantisedWeights, Weights, matrices_at
from ..weights.formats import fp8, int4
from ..weights.formats.banded import Coded
from ..weights.formats.matrix import Quantised
from ..weights.random import RandomMxfp4, RandomWeights
from .calibration import Calibration


def check_format(wanted: str | None, stored: Format | None = None) -> None:
    if wanted is not None and wanted not in WEIGHT_FORMATS:
        raise RequestError(f"weights is {wanted!r}; use {' or '.join(WEIGHT_FORMATS)}, or leave it out", "weights")
    if wanted and stored and wanted != option_for(stored):
        raise RequestError(
            f"weights is {wanted}, but this checkpoint is already {option_for(stored)}, and quantising twice adds "
            "both errors; leave the option out, or load the BF16 or FP16 release",
            "weights",
        )


def quantise(weights: Weights, format: str | None) -> Weights:
    """The layers in `format`, and the LM head in FP8. What is quantised already stays as it is."""
    check_format(format, weights.spec.layer_format)
    if isinstance(weights, RandomWeights) and weights.spec.experts and weights.spec.experts.format == "mxfp4":
        weights = RandomMxfp4(weights)
    return weights if format is None else _AtLoad(weights, format)


class _AtLoad(PartlyQuantised):
    def __init__(self, source: Weights, format: str) -> None:
        super().__init__(source)
        self._calibrations: dict[tuple[torch.device, torch.dtype], Calibration] = {}
        self.spec = quantised_spec(source.spec, format)

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, Mapping[str, Coded]]:
        if isinstance(self._rest, QuantisedWeights) and self._rest.spec.layer_format:
            return self._rest.quantised_layer(index, device, dtype)
        names = matrices_at(self.spec, index)
        if self.spec.layer_format == "fp8":
            layer = self._rest.layer(index, device, dtype)
            matrices = {name: fp8.quantise(getattr(layer, name)) for name in names}
        else:
            layer, power = self._calibration(device, dtype).balanced(index)
            matrices = {name: int4.quantise(getattr(layer, name), power[name]) for name in names}
        for matrix in matrices.values():
            check_fit(matrix, f"Layer {index}")
        return Layer.without_matrices(layer.vectors()), matrices

    def quantised_expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> Mapping[str, Coded]:
        if isinstance(self._rest, QuantisedWeights) and self._rest.spec.format_of(f"{OF_EXPERTS}down"):
            return self._rest.quantised_expert(layer, index, device, dtype)
        if self.spec.format_of(f"{OF_EXPERTS}down") == "fp8":
            expert = self._rest.expert(layer, index, device, dtype)
            matrices = {name: fp8.quantise(matrix) for name, matrix in expert.items()}
        else:
            expert, power = self._calibration(device, dtype).balanced_expert(layer, index)
            matrices = {name: int4.quantise(matrix, power[name]) for name, matrix in expert.items()}
        for matrix in matrices.values():
            check_fit(matrix, f"Expert {index} of layer {layer}")
        return matrices

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        if isinstance(self._rest, QuantisedWeights) and self._rest.spec.head_format:
            return self._rest.quantised_head(device, dtype)
        power = self._calibration(device, dtype).head_power()
        head = fp8.quantise_finely(self._rest.head(device, dtype), power)
        check_fit(head, "The LM head")
        return head

    def _calibration(self, device: torch.device, dtype: torch.dtype) -> Calibration:
        if (device, dtype) not in self._calibrations:
            self._calibrations[device, dtype] = Calibration(self._rest, device, dtype)
        return self._calibrations[device, dtype]


def check_fit(matrix: Quantised, where: str) -> None:
    if matrix.flaw():
        raise ModelError(f"{where} has a weight that is too large to quantise, or not a number; run it unquantised")
