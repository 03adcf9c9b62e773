"""The model, decoding a token for each of many conversations at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.formats import ENCODINGS
from ..options import Progress
from ..reference.experts import mix_experts
from ..reference.model import add_attention, add_mlp, embed, project, rms_norm
from ..weights.base import Layer, QuantisedWeights, Weights, dtype_of
from ..weights.formats.banded import Coded, bands_of
from ..weights.formats.matrix import Quantised
from .mixers import Mixers, Slots

EXPERTS_TOGETHER = 16


class _Stack:
    """Like matrices. Quantised ones stay small, and are expanded at each use."""

    def __init__(self, matrices: Sequence[Tensor | Coded]) -> None:
        self._bands = [_Band(like) for like in zip(*map(bands_of, matrices), strict=True)]

    def take(self, ids: Tensor | slice, dtype: torch.dtype) -> Tensor:
        bands = [band.take(ids, dtype) for band in self._bands]
        return torch.cat(bands, 1) if len(bands) > 1 else bands[0]


class _Band:
    """Their rows that have one format. Codes of 4 bits share a byte."""

    def __init__(self, matrices: Sequence[Tensor | Quantised]) -> None:
        first = matrices[0]
        self._like = first.take_rows(torch.arange(0)) if isinstance(first, Quantised) else None
        self._columns = first.shape[1]
        self._nibbles = self._like is not None and ENCODINGS[self._like.format].bits == 4
        self._parts = [torch.stack(like) for like in zip(*map(self._pack, matrices), strict=True)]

    def _pack(self, matrix: Tensor | Quantised) -> list[Tensor]:
        if isinstance(matrix, Tensor):
            return [matrix]
        codes, *others = matrix.parts
        if self._nibbles:
            low, high = F.pad(codes, (0, self._columns % 2)).chunk(2, 1)
            codes = low | high << 4
        return [codes, *others]

    def take(self, ids: Tensor | slice, dtype: torch.dtype) -> Tensor:
        chosen = [part[ids] for part in self._parts]
        if self._like is None:
            return chosen[0].to(dtype)
        codes, *others = (part.flatten(0, 1) for part in chosen)
        if self._nibbles:
            codes = torch.cat([codes & 15, codes >> 4], 1)[:, : self._columns]
        return self._like.with_parts([codes, *others]).dequantise(dtype).view(len(chosen[0]), -1, self._columns)


class BatchedModel:
    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype, packed: bool, progress: Progress | None = None
    ) -> None:
        """`packed` keeps quantised matrices small, which is slow."""
        self.spec = spec = weights.spec
        self.device, self.dtype = device, dtype
        self._mixers = Mixers(spec, device, dtype)
        self.note = self._mixers.note
        self.embedding = weights.embedding(device, dtype)
        self.head = self.embedding if spec.tied else weights.head(device, dtype)
        self.final_norm = weights.final_norm(device, dtype)
        self._layers: list[tuple[Layer, dict[str, _Stack], dict[str, _Stack]]] = []
        for index in range(len(spec.layers)):
            self._layers.append(self._load(weights, index, packed))
            if progress:
                progress("Loading weights", index + 1, len(spec.layers))

    def _load(self, weights: Weights, index: int, packed: bool) -> tuple[Layer, dict[str, _Stack], dict[str, _Stack]]:
        """A layer, the packed matrices that it lacks, and its experts."""
        device, dtype = self.device, self.dtype
        narrow = torch.float16 if self.spec.dtype == "float16" else torch.bfloat16
        coded = weights if packed and isinstance(weights, QuantisedWeights) else None
        if coded and self.spec.layer_format:
            layer, matrices = coded.quantised_layer(index, device, narrow)
            layer = replace(
                layer, **{name: part.to(dtype_of(self.spec, name, dtype)) for name, part in layer.vectors().items()}
            )
        else:
            layer, matrices = weights.layer(index, device, dtype), {}
        stacks = {}
        if experts := self.spec.layers[index].experts:
            read = partial(weights.expert, index, device=device, dtype=dtype)
            small = coded and experts.format and partial(coded.quantised_expert, index, device=device, dtype=narrow)
            each = [(small or read)(expert) for expert in range(experts.count)]
            stacks = {name: _Stack([expert[name] for expert in each]) for name in each[0]}
        return layer, {name: _Stack([matrix]) for name, matrix in matrices.items()}, stacks

    def forward(
        self, tokens: Tensor, slots: Sequence[Slots], positions: Tensor, shared: int, taps: Sequence[int]
    ) -> Tensor:
        """The residuals after the layers `taps`: [slot, tap, hidden]. Only experts make it wait for the device."""
        residual, tapped = embed(self.spec, self.embedding, tokens), []
        for index, (spec, (layer, packed, experts)) in enumerate(zip(self.spec.layers, self._layers, strict=True)):
            layer = replace(layer, **{name: stack.take(slice(1), self.dtype)[0] for name, stack in packed.items()})
            mixed = self._mixers.mix(spec, layer, project(spec, layer, residual), slots[index], positions, shared)
            residual = add_attention(spec, layer, residual, mixed)
            mix = partial(mix_experts, fetch=partial(self._fetch, experts), together=EXPERTS_TOGETHER)
            residual = add_mlp(spec, layer, residual, partial(mix, spec.experts, layer) if spec.experts else None)
            if index in taps:
                tapped.append(residual)
        return torch.stack(tapped, 1)

    def _fetch(self, experts: dict[str, _Stack], ids: list[int]) -> tuple[Tensor, Tensor]:
        chosen = torch.tensor(ids, device=self.device)
        return experts["gate_up"].take(chosen, self.dtype), experts["down"].take(chosen, self.dtype)

    def normed(self, residual: Tensor) -> Tensor:
        """What the head reads."""
        return rms_norm(residual, self.final_norm, self.spec.rms_eps)
