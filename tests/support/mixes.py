"""Specs whose matrices differ in format, and random codes for them."""

from dataclasses import replace

import torch

from monokernel.model.formats import ENCODINGS
from monokernel.model.spec import NEVER_QUANTISED, OF_EXPERTS
from monokernel.weights.base import Layer, PartlyQuantised, expert_shapes, matrices_at
from monokernel.weights.formats import fp8
from monokernel.weights.formats.banded import join
from monokernel.weights.formats.matrix import Quantised
from monokernel.weights.random import RandomWeights


def mixed(spec, head, **matrices):
    """Each matrix has a list with each layer's format, or a tuple of its parts' formats."""
    layers = [
        {name.replace("experts_", OF_EXPERTS): own if isinstance(own, tuple) else (own,) for name, own in pairs}
        for pairs in (zip(matrices, layer, strict=True) for layer in zip(*matrices.values(), strict=True))
    ]
    return replace(spec.with_formats(layers), head_format=head)


def as_q4_k_m(spec):
    """Like llama.cpp's mix, which has the head, and half of the layers' values and "down", in Q6_K."""
    layers = []
    for index, layer in enumerate(spec.layers):
        more = "q6_k" if index % 2 else "q4_k"
        names = (name for name in layer.all_matrices(spec.hidden) if name not in NEVER_QUANTISED)
        parts = tuple(more if part == 2 else "q4_k" for part in range(len(layer.qkv_parts)))
        layers.append({name: (more if name.endswith("down") else "q4_k",) for name in names} | {"qkv": parts})
    return replace(spec.with_formats(layers), head_format="q6_k")


def random_matrix(format, rows, columns, dtype):
    """Every code and multiple, and scales of either sign. The weights are about as large as RandomWeights'."""
    plain = (torch.randn(rows, columns) * columns**-0.5).to(dtype)
    if format in (None, "fp8"):
        return fp8.quantise(plain) if format else plain
    encoding, family = ENCODINGS[format], format.removesuffix("_short")
    groups, pairs = -(-columns // encoding.group), 1 + (family in ("q4_1", "q5_1", "q4_k", "q5_k"))

    def draw(stop, count):
        return torch.randint(stop, (rows, count), dtype=torch.uint8)

    scales, more = torch.randn(rows, -(-columns // encoding.column_multiple) * pairs), {}
    if pairs == 2:  # Offsets that leave the weights about centred.
        scales[:, 1::2] = scales[:, ::2] * -(1 << encoding.bits - 1) * (0.5 + torch.rand(rows, 1))
    if family.startswith("int4"):
        more = {"zeros": draw(17, groups)}
    elif encoding.block:
        multiples = draw({"nvfp4": 127, "q6_k": 256}.get(family, 64), groups * pairs)
        more = {"multiples": multiples.view(torch.int8) if family == "q6_k" else multiples}
    matrix = Quantised(format, draw(1 << encoding.bits, columns), scales, **more)
    scales = scales * columns**-0.5 / matrix.dequantise().std()
    if family == "mxfp4":
        return replace(matrix, scales=scales.abs().log2().round().exp2().bfloat16())
    stored = dtype if family.startswith("int4") else torch.float32 if family == "nvfp4" else torch.float16
    return replace(matrix, scales=scales.to(stored))


class RandomMix(PartlyQuantised):
    def __init__(self, spec):
        super().__init__(RandomWeights(spec))

    def quantised_layer(self, index, device, dtype):
        torch.manual_seed(index)
        matrices = {name: self._matrix(index, name, device, dtype) for name in matrices_at(self.spec, index)}
        return Layer.without_matrices(self._rest.layer(index, device, dtype).vectors()), matrices

    def quantised_expert(self, layer, index, device, dtype):
        torch.manual_seed(1000 + 100 * layer + index)
        return {name: self._matrix(layer, OF_EXPERTS + name, device, dtype) for name in expert_shapes(self.spec)}

    def quantised_head(self, device, dtype):
        torch.manual_seed(999)
        return _moved(random_matrix(self.spec.head_format, self.spec.vocab, self.spec.hidden, dtype), device)

    def _matrix(self, index, name, device, dtype):
        layer = self.spec.layers[index]
        columns, bands = layer.all_matrices(self.spec.hidden)[name][1], self.spec.bands(layer, name)
        return join(_moved(random_matrix(format, rows, columns, dtype), device) for rows, format in bands)


def _moved(band, device):
    return band.to(device) if torch.is_tensor(band) else band.with_parts([part.to(device) for part in band.parts])
