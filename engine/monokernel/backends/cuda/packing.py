"""Holds a model in the kernel's layout, and lends one layer at a time, without its experts, back to PyTorch."""

from collections.abc import Mapping, Sequence
from math import ceil, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.spec import NEVER_QUANTISED, OF_EXPERTS, LayerSpec, Shapes
from ...options import Progress
from ...weights.base import Layer, QuantisedWeights, Weights
from ...weights.formats.banded import Band, Coded, bands_of, format_of
from ...weights.formats.matrix import Quantised
from .arguments import Repack
from .layers import LayerKind
from .plan import Plan
from .runtime import Runtime
from .shapes import Vectors
from .source import repack_program
from .streams import Streams

_SAMPLED_ROWS = 512
_MOST_BANDS = 4  # As in kernels/repack.cuh.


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
        """Of several GPUs, number `rank` holds its share of the LM head's rows.

        PyTorch's cache is emptied before anything lasting is allocated. A small buffer inside a large freed block would
        keep all of that block from the KV pool.
        """
        spec, device, layers = plan.spec, runtime.device, len(plan.spec.layers)
        self.plan, self._device = plan, device
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self._repack = runtime.compile(repack_program(plan))
        self._layout = Streams(plan)
        self.streams = torch.empty(self._layout.total_bytes, dtype=torch.uint8, device=device)
        if self._layout.mixed:
            offsets = torch.tensor(self._layout.offsets).flatten().view(torch.uint8)
            self.streams[: len(offsets)] = offsets
        self.routed = torch.zeros(layers, plan.routed_ffn.experts, dtype=torch.int32, device=device)
        self.final_norm = padded(weights.final_norm(device, self.dtype), plan.hidden)

        # The head goes first, so that its plain copy is gone before the embedding arrives.
        self.sampled_ids = slice(0, spec.vocab, ceil(spec.vocab / _SAMPLED_ROWS))  # Their rows stay, for checking.
        sampled = len(range(spec.vocab)[self.sampled_ids])
        self.sampled_head = torch.empty(sampled, spec.hidden, dtype=self.dtype, device=device)
        self._head_rows = slice(rank * plan.head.rows, (rank + 1) * plan.head.rows)
        if isinstance(weights, QuantisedWeights) and spec.head_format:
            head = weights.quantised_head(device, self.dtype)
            own = {"head": head.take_rows(self._head_rows)}
            self._move(plain_codes(own, {"head": plan.head.shape}), layers, pack=True)
            self.sampled_head.copy_(head.take_rows(self.sampled_ids).dequantise(self.dtype))
            del head, own
        elif not spec.tied:
            self._pack_head(padded(weights.head(device, self.dtype), plan.hidden))
        torch.cuda.empty_cache()
        self.embedding = padded(weights.embedding(device, self.dtype), plan.hidden)
        if spec.tied and not spec.head_format:
            self._pack_head(self.embedding)

        torch.cuda.empty_cache()
        self.unpacked = [Unpacked(kind, plan, self.embedding) for kind in plan.kinds]
        self.vectors = self.embedding.new_zeros(layers, plan.vector_values)
        self.layer_index = torch.zeros((), dtype=torch.int32, device=device)  # Of the latest routed one unpacked.
        for index, layer in enumerate(spec.layers):
            self._pack_layer(weights, index)
            for expert in range(layer.experts.count if layer.experts else 0):
                self._pack_expert(weights, index, expert)
            progress("Packing weights", index + 1, layers)
        torch.cuda.empty_cache()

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
        self.sampled_head.copy_(head[self.sampled_ids, : self.plan.spec.hidden])

    def _pack_layer(self, weights: Weights, index: int) -> None:
        unpacked = self.unpacked[self.plan.schedule[index]]
        matrices: Mapping[str, Coded | Tensor]
        if self.plan.spec.layer_format:
            assert isinstance(weights, QuantisedWeights)
            layer, matrices = weights.quantised_layer(index, self._device, self.dtype)
        else:
            layer = weights.layer(index, self._device, self.dtype)
            matrices = {name: getattr(layer, name) for name in unpacked.shapes}
        fill(unpacked.parts, layer.vectors())
        kept = {name: part for name, part in unpacked.parts.items() if name in NEVER_QUANTISED}
        self._pack({**matrices, **kept}, index)
        self.vectors[index] = unpacked.vectors

    def _pack_expert(self, weights: Weights, layer: int, index: int) -> None:
        if self.plan.routed_ffn.mlp["down"].format:
            assert isinstance(weights, QuantisedWeights)
            self._pack(weights.quantised_expert(layer, index, self._device, self.dtype), layer, index)
        else:
            self._pack(weights.expert(layer, index, self._device, self.dtype), layer, index)

    def _pack(self, matrices: Mapping[str, Coded | Tensor], layer: int, expert: int = -1) -> None:
        """A layer's stream, or one of its experts, a band at a time."""
        planned = self._layout.matrices(layer)
        for place, key in enumerate(key for key in planned if key.startswith(OF_EXPERTS) == (expert >= 0)):
            name, (matrix, bands), start = key.removeprefix(OF_EXPERTS), planned[key], 0
            for index, (rows, (end, format)) in enumerate(zip(bands_of(matrices[name]), bands, strict=True)):
                assert format_of(rows) == format, f"{key} of layer {layer} is not in the format of its spec"
                plain, start = _plain_rows(name, rows, (end - start, matrix.columns)), end
                self._move(plain, layer, pack=True, expert=expert, band=1 + place * _MOST_BANDS + index)

    def _move(
        self,
        plain: Sequence[Tensor],
        layer: int,
        pack: bool,
        expert: int = -1,
        unquantised: Tensor | None = None,
        band: int = 0,
    ) -> None:
        """`plain` is kernels/formats/dense.cuh's PlainRows, as far as the format has them."""
        addresses = [tensor.data_ptr() for tensor in (self.streams, *plain)]
        others = None if unquantised is None else unquantised.data_ptr()
        self._repack(Repack(*addresses, unquantised=others, layer=layer, pack=pack, expert=expert, band=band))


def padded(tensor: Tensor, columns: int) -> Tensor:
    missing = columns - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def _plain_rows(name: str, rows: Band, shape: tuple[int, int]) -> list[Tensor]:
    """Copied only if they need padding."""
    if rows.shape == shape:
        return [part.contiguous() for part in ([rows] if isinstance(rows, Tensor) else rows.parts)]
    if isinstance(rows, Tensor):
        return plain_values({name: rows}, {name: shape})
    return plain_codes({name: rows}, {name: shape})


def plain_values(matrices: Mapping[str, Tensor], shapes: Shapes) -> list[Tensor]:
    plain = next(iter(matrices.values())).new_zeros(_values(shapes))
    fill(split(plain, shapes), matrices)
    return [plain]


def plain_codes(matrices: Mapping[str, Quantised], shapes: Shapes) -> list[Tensor]:
    """Padding rows get a scale of 0, and padding columns meet inputs of 0."""
    plain, example = [], next(iter(matrices.values()))
    for index, part in enumerate(example.parts):
        run = example.column_multiple if index else 1
        each = part.shape[1] // ceil(example.shape[1] / run)
        sized = {name: (rows, columns // run * each) for name, (rows, columns) in shapes.items()}
        plain.append(part.new_zeros(_values(sized)))
        fill(split(plain[-1], sized), {name: matrix.parts[index] for name, matrix in matrices.items()})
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
