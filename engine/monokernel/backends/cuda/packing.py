"""Holds a model in the kernel's layout, and lends one layer at a time, without its experts, back to PyTorch."""

from collections.abc import Mapping, Sequence
from math import ceil, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.spec import GROUP, MX_GROUP, LayerSpec, Shapes
from ...options import Progress
from ...weights.base import Layer, QuantisedWeights, Weights
from ...weights.formats.matrix import Quantised
from .arguments import Repack
from .layers import LayerKind
from .plan import Plan
from .runtime import Runtime
from .shapes import Vectors
from .source import repack_program

_SAMPLED_ROWS = 512


class Unpacked:
    """One layer of a kind in 16 bits and plain rows, padded as the kernel's are."""

    def __init__(self, kind: LayerKind, plan: Plan, like: Tensor) -> None:
        self.shapes, others = kind.shapes(quantisable=True), kind.shapes(quantisable=False)
        self.matrices, self.unquantised = like.new_zeros(_values(self.shapes)), like.new_zeros(_values(others))
        self.vectors = like.new_zeros(plan.vector_values)
        self.parts = split(self.matrices, self.shapes) | split(self.unquantised, others)
        self.parts |= vector_views(self.vectors, kind, plan.mixer_vector_values)
        self.layer = _unpadded(kind.spec, plan.spec.hidden, self.parts)


class PackedModel:
    def __init__(self, weights: Weights, plan: Plan, runtime: Runtime, progress: Progress, rank: int = 0) -> None:
        """Of several GPUs, number `rank` holds its share of the LM head's rows."""
        spec, device, layers = plan.spec, runtime.device, len(plan.spec.layers)
        self.plan, self._device = plan, device
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self._repack = runtime.compile(repack_program(plan))
        self.streams = torch.empty(plan.stream_bytes, dtype=torch.uint8, device=device)
        self.routed = torch.zeros(layers, plan.routed_ffn.experts, dtype=torch.int32, device=device)
        self.final_norm = padded(weights.final_norm(device, self.dtype), plan.hidden)

        # The head goes first, so that its plain copy is gone before the embedding arrives.
        self.sampled_ids = slice(0, spec.vocab, ceil(spec.vocab / _SAMPLED_ROWS))  # Their rows stay, for checking.
        self._head_rows = slice(rank * plan.head.rows, (rank + 1) * plan.head.rows)
        if isinstance(weights, QuantisedWeights) and spec.head_format:
            head = weights.quantised_head(device, self.dtype)
            own = {"head": head.take_rows(self._head_rows)}
            self._move(plain_codes(own, {"head": plan.head.shape}), layers, pack=True)
            self.sampled_head = head.take_rows(self.sampled_ids).dequantise()
            del head, own
        elif not spec.tied:
            self._pack_head(padded(weights.head(device, self.dtype), plan.hidden))
        self.embedding = padded(weights.embedding(device, self.dtype), plan.hidden)
        if spec.tied and not spec.head_format:
            self._pack_head(self.embedding)

        self.unpacked = [Unpacked(kind, plan, self.embedding) for kind in plan.kinds]
        self.vectors = self.embedding.new_zeros(layers, plan.vector_values)
        self.layer_index = torch.zeros((), dtype=torch.int32, device=device)  # Of the latest routed one unpacked.
        for index, layer in enumerate(spec.layers):
            self._pack_layer(weights, index)
            for expert in range(layer.experts.count if layer.experts else 0):
                self._pack_expert(weights, index, expert)
            progress("Packing weights", index + 1, layers)

    def unpack(self, index: int) -> Layer:
        """It is valid until another layer of its kind is unpacked."""
        unpacked = self.unpacked[self.plan.schedule[index]]
        self._move([unpacked.matrices], index, pack=False, unquantised=unpacked.unquantised)
        unpacked.vectors.copy_(self.vectors[index])
        if self.plan.spec.layers[index].experts:
            self.layer_index.fill_(index)
        return unpacked.layer

    def _pack_head(self, head: Tensor) -> None:
        own = head[self._head_rows]
        missing = self.plan.head.rows - len(own)
        self._move([F.pad(own, (0, 0, 0, missing)) if missing else own], len(self.plan.spec.layers), pack=True)
        self.sampled_head = head[self.sampled_ids, : self.plan.spec.hidden].clone()

    def _pack_layer(self, weights: Weights, index: int) -> None:
        unpacked = self.unpacked[self.plan.schedule[index]]
        if self.plan.spec.layer_format:
            assert isinstance(weights, QuantisedWeights)
            layer, codes = weights.quantised_layer(index, self._device, self.dtype)
            plain = plain_codes(codes, unpacked.shapes)
        else:
            layer, plain = weights.layer(index, self._device, self.dtype), [unpacked.matrices]
            fill(unpacked.parts, {name: getattr(layer, name) for name in unpacked.shapes})
        fill(unpacked.parts, layer.vectors())
        self._move(plain, index, pack=True, unquantised=unpacked.unquantised)
        self.vectors[index] = unpacked.vectors

    def _pack_expert(self, weights: Weights, layer: int, index: int) -> None:
        mlp = self.plan.routed_ffn.mlp
        shapes = {name: matrix.shape for name, matrix in mlp.items()}
        if mlp["down"].format:
            assert isinstance(weights, QuantisedWeights)
            plain = plain_codes(weights.quantised_expert(layer, index, self._device, self.dtype), shapes)
        else:
            plain = plain_values(weights.expert(layer, index, self._device, self.dtype), shapes)
        self._move(plain, layer, pack=True, expert=index)

    def _move(
        self, plain: Sequence[Tensor], layer: int, pack: bool, expert: int = -1, unquantised: Tensor | None = None
    ) -> None:
        """`plain` is kernels/formats/dense.cuh's PlainRows, as far as the format has them."""
        addresses = [tensor.data_ptr() for tensor in (self.streams, *plain)]
        others = None if unquantised is None else unquantised.data_ptr()
        self._repack(Repack(*addresses, unquantised=others, layer=layer, pack=pack, expert=expert))


def padded(tensor: Tensor, columns: int) -> Tensor:
    missing = columns - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def plain_values(matrices: Mapping[str, Tensor], shapes: Shapes) -> list[Tensor]:
    plain = next(iter(matrices.values())).new_zeros(_values(shapes))
    fill(split(plain, shapes), matrices)
    return [plain]


def plain_codes(matrices: Mapping[str, Quantised], shapes: Shapes) -> list[Tensor]:
    """Padding rows get a scale of 0, and padding columns meet inputs of 0."""
    plain, example = [], next(iter(matrices.values()))
    for field, width in (("codes", 1), ("scales", MX_GROUP if example.format == "mxfp4" else GROUP), ("zeros", GROUP)):
        if (part := getattr(example, field)) is not None:
            sized = {name: (rows, columns // width) for name, (rows, columns) in shapes.items()}
            plain.append(part.new_zeros(_values(sized)))
            fill(split(plain[-1], sized), {name: getattr(matrix, field) for name, matrix in matrices.items()})
    return plain


def _values(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(prod, shapes.values()))


def split(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Views of the last axis."""
    parts = torch.split(flat, [prod(shape) for shape in shapes.values()], -1)
    return {name: torch.unflatten(part, -1, shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def vector_views(flat: Tensor, kind: LayerKind, ffn_at: int) -> dict[str, Tensor]:
    """An MLP's biases lose the axis that counts its one expert."""
    views = _views(flat, kind.mixer.vectors) | _views(flat[ffn_at:], kind.ffn.vectors)
    return views | {name: views[name][0] for name in ("gate_up_bias", "down_bias") if not kind.ffn.routed}


def _views(flat: Tensor, vectors: Vectors) -> dict[str, Tensor]:
    sizes = [vector.halves for vector in vectors.values()]
    parts = zip(vectors.items(), torch.split(flat[: sum(sizes)], sizes), strict=True)
    return {name: (part.view(torch.float32) if each.fp32 else part).view(each.shape) for (name, each), part in parts}


def fill(targets: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        scratch = targets[name]
        if (axis := {"gate_up": 0, "gate_up_bias": -1}.get(name)) is not None:  # Each half has its own padding.
            part, scratch = torch.unflatten(part, axis, (2, -1)), torch.unflatten(scratch, axis, (2, -1))
        scratch[tuple(slice(size) for size in part.shape)] = part


def _unpadded(spec: LayerSpec, hidden: int, parts: Mapping[str, Tensor]) -> Layer:
    """The hidden size's padding is cut off, since a norm would count it. The MLP's stays, and adds zeros."""
    shapes = {**spec.matrices(hidden), **spec.vectors(hidden)}
    for name, axis in (("gate_up", 0), ("down", 1), ("gate_up_bias", -1)):
        if name in shapes:
            sizes = list(shapes[name])
            sizes[axis] = parts[name].shape[axis]
            shapes[name] = tuple(sizes)
    return Layer.without_matrices({name: parts[name][tuple(map(slice, shape))] for name, shape in shapes.items()})
