"""One rank's part of a model's weights. Quantised matrices are cut as they are, so they keep their values."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil

import torch
from torch import Tensor

from ..model.mixers import Attention, DeltaNet, LatentAttention
from ..model.sharding import Share, head_shares, shard, value_width, width_share
from ..model.spec import OF_EXPERTS, Format, Mlp, ModelSpec
from .base import Layer, QuantisedWeights, Weights
from .checkpoint import Checkpoint
from .formats.banded import Band, Coded, bands_of, join
from .formats.matrix import Quantised
from .names import Projection, Projections
from .safetensors_io import Stored

_ADDED_ONCE = ("out_bias", "down_bias")  # The ranks' outputs are summed, so only the first has them.
_CUT_IN_FILES = {"out", "gate_up", "gate_up_bias", "down"}


def shard_weights(weights: Weights, rank: int, ranks: int, home: torch.device | None = None) -> Weights:
    """The weights of `shard(weights.spec, ranks)`. The embedding, the head, norms and routers stay whole.

    Of plain files, a rank reads only its own part of most matrices. Otherwise a layer or an expert is made whole and
    then cut. That happens on `home`, if given, and so does any quantising: ranks with one home agree on what they
    share, whatever their own devices.
    """
    if ranks == 1:
        return weights
    if isinstance(weights, QuantisedWeights):
        return _QuantisedShard(weights, rank, ranks, home)
    # Widening, and reordering interleaved experts, are far faster on a GPU.
    if isinstance(weights, Checkpoint) and not (weights.spec.widened_from or weights.spec.names.interleaved_experts):
        return _FileShard(weights, rank, ranks)
    return _Shard(weights, rank, ranks, home)


@dataclass(frozen=True)
class Cut:
    """The runs that a rank takes along one axis of a tensor, one after another."""

    axis: int
    shares: Sequence[Share]

    def of(self, whole: Tensor, device: torch.device) -> Tensor:
        shape, at = list(whole.shape), 0
        shape[self.axis] = sum(share.size for share in self.shares)
        part = whole.new_zeros(shape, device=device)
        for share in self.shares:
            count = max(0, min(share.stop, whole.shape[self.axis]) - share.start)
            if count:
                part.narrow(self.axis, at, count).copy_(whole.narrow(self.axis, share.start, count))
            at += share.size
        return part

    def of_coded(self, whole: Coded, device: torch.device) -> Coded:
        """A share of rows lies within one band."""
        bands = bands_of(whole)
        if self.axis or len(bands) == 1:
            return join(self._of_band(band, device) for band in bands)
        starts, parts = list(accumulate((band.shape[0] for band in bands[:-1]), initial=0)), []
        for share in self.shares:
            index = bisect_right(starts, share.start) - 1
            own = Share(share.start - starts[index], share.stop - starts[index], share.size)
            parts.append(Cut(0, [own])._of_band(bands[index], device))
        return join(parts)

    def _of_band(self, whole: Band, device: torch.device) -> Band:
        """Padding has a scale of zero."""
        if isinstance(whole, Tensor):
            return self.of(whole, device)
        if not self.axis:
            return whole.with_parts([self.of(part, device) for part in whole.parts])
        run, parts = whole.column_multiple, [self.of(whole.codes, device)]
        runs = [Share(share.start // run, ceil(share.stop / run), share.size // run) for share in self.shares]
        for part in whole.parts[1:]:
            each = part.shape[1] // ceil(whole.shape[1] / run)
            parts.append(Cut(1, [share.times(each) for share in runs]).of(part, device))
        return whole.with_parts(parts)


class _Shard:
    def __init__(self, whole: Weights, rank: int, ranks: int, home: torch.device | None) -> None:
        self.spec = shard(whole.spec, ranks)
        self._whole, self._rank, self._ranks, self._home = whole, rank, ranks, home

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._whole.embedding(self._home or device, dtype).to(device)

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._whole.final_norm(self._home or device, dtype).to(device)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._whole.head(self._home or device, dtype).to(device)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        return self._cut_layer(index, self._whole.layer(index, self._home or device, dtype), device)

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        cuts, whole = self._expert_cuts(), self._whole.expert(layer, index, self._home or device, dtype)
        return {name: cuts[name].of(matrix, device) for name, matrix in whole.items()}

    def _cut_layer(self, index: int, whole: Layer, device: torch.device) -> Layer:
        cuts = self._layer_cuts(index)
        held = {name: part for name, part in vars(whole).items() if part is not None and part.numel()}
        parts = {name: cuts[name].of(part, device) if name in cuts else part.to(device) for name, part in held.items()}
        if self._rank:
            parts |= {name: torch.zeros_like(parts[name]) for name in _ADDED_ONCE if name in parts}
        return Layer.without_matrices(parts)

    def _layer_cuts(self, index: int) -> dict[str, Cut]:
        return layer_cuts(self._whole.spec, index, self._rank, self._ranks)

    def _expert_cuts(self) -> dict[str, Cut]:
        experts = self._whole.spec.experts
        assert experts is not None
        return _mlp_cuts(experts, experts.format, self._rank, self._ranks)


class _FileShard(_Shard):
    """All but the mixer's inputs, whose rows may be reordered once they are read, are cut on the way from the file."""

    def __init__(self, whole: Checkpoint, rank: int, ranks: int) -> None:
        super().__init__(whole, rank, ranks, None)
        self._whole = own = copy(whole)
        own._names = whole._names.changed(self._cut_projections)

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        return self._whole.expert(layer, index, device, dtype)

    def _layer_cuts(self, index: int) -> dict[str, Cut]:
        return {name: cut for name, cut in super()._layer_cuts(index).items() if name not in _CUT_IN_FILES}

    def _cut_projections(self, index: int, projections: Projections, of_expert: bool) -> Projections:
        cuts = self._expert_cuts() if of_expert else super()._layer_cuts(index)
        found = dict(projections)
        for name in projections.keys() & _CUT_IN_FILES:
            stacked = projections[name]
            cut = cuts[name] if len(stacked) == 1 else Cut(0, cuts[name].shares[:1])  # Gate and up are cut alike.
            found[name] = [_CutProjection.of(each, cut) for each in stacked]
        return found


@dataclass(frozen=True, kw_only=True)
class _CutProjection(Projection):
    whole: Projection
    cut: Cut

    @classmethod
    def of(cls, whole: Projection, cut: Cut) -> "_CutProjection":
        size = sum(share.size for share in cut.shares)
        rows, columns = (whole.rows, size) if cut.axis else (size, whole.columns)
        return cls(whole.module, rows, columns, whole.biased, whole=whole, cut=cut)

    def read(self, tensors: Mapping[str, Stored], part: str, device: torch.device) -> Tensor:
        mapped = self.whole.read(tensors, part, torch.device("cpu"))
        return self.cut.of(mapped, device) if self.cut.axis < mapped.ndim else mapped  # A bias has no columns.


class _QuantisedShard(_Shard, QuantisedWeights):
    _whole: QuantisedWeights

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, Mapping[str, Coded]]:
        layer, matrices = self._whole.quantised_layer(index, self._home or device, dtype)
        cuts = layer_cuts(self._whole.spec, index, self._rank, self._ranks)
        return self._cut_layer(index, layer, device), self._cut_codes(index, "", matrices, cuts, device)

    def quantised_expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> Mapping[str, Coded]:
        whole = self._whole.quantised_expert(layer, index, self._home or device, dtype)
        return self._cut_codes(layer, OF_EXPERTS, whole, self._expert_cuts(), device)

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        head = self._whole.quantised_head(self._home or device, dtype)
        return head.with_parts([part.to(device) for part in head.parts])

    def _cut_codes(
        self, layer: int, prefix: str, matrices: Mapping[str, Coded], cuts: Mapping[str, Cut], device: torch.device
    ) -> dict[str, Coded]:
        def cuttable(name: str, matrix: Coded) -> Coded:
            wanted = self.spec.formats_of(self.spec.layers[layer], prefix + name)
            return matrix.shortened() if isinstance(matrix, Quantised) and matrix.format not in wanted else matrix

        return {name: cuts[name].of_coded(cuttable(name, matrix), device) for name, matrix in matrices.items()}


def layer_cuts(spec: ModelSpec, index: int, rank: int, ranks: int) -> dict[str, Cut]:
    """For the fields of `Layer` that are not copied whole."""
    layer = spec.layers[index]
    mixer, (heads, groups) = layer.mixer, head_shares(layer.mixer, rank, ranks)
    cuts = {"out": Cut(1, [heads.times(value_width(mixer))])}
    if isinstance(mixer, Attention):
        cuts |= _attention_cuts(mixer, heads, groups)
    elif isinstance(mixer, DeltaNet):
        cuts |= _delta_net_cuts(mixer, heads, groups)
    else:
        cuts |= _latent_cuts(mixer, heads)
    if layer.dense:
        cuts |= _mlp_cuts(layer.dense, spec.format_of("down"), rank, ranks)
    biased = _mlp_cuts(layer.experts, layer.experts.format, rank, ranks) if layer.experts else cuts
    return cuts | {"gate_up_bias": replace(biased["gate_up"], axis=-1)}


def _attention_cuts(mixer: Attention, heads: Share, kv_heads: Share) -> dict[str, Cut]:
    queries, keys = (heads.times(mixer.head_dim), mixer.q_dim), (kv_heads.times(mixer.head_dim), mixer.kv_dim)
    rows = _stacked(queries, *[keys] * (2 - mixer.v_from_k), *[queries] * mixer.gated)
    return {"qkv": rows, "qkv_bias": rows, "sinks": Cut(0, [heads])}


def _latent_cuts(mixer: LatentAttention, heads: Share) -> dict[str, Cut]:
    """Every rank makes and caches the latents."""
    queries = heads.times(mixer.plain_dim + mixer.rope_dim), mixer.q_dim
    return {
        "qkv": _stacked(_all(mixer.q_rank) if mixer.q_rank else queries, _all(mixer.cached_values)),
        "q_up": _stacked(queries),
        "k_up": Cut(0, [heads.times(mixer.kv_rank)]),
        "v_up": Cut(0, [heads.times(mixer.value_dim)]),
    }


def _delta_net_cuts(net: DeltaNet, heads: Share, key_heads: Share) -> dict[str, Cut]:
    keys = key_heads.times(net.key_dim), net.key_heads * net.key_dim
    values, each = (heads.times(net.value_dim), net.out_dim), (heads, net.value_heads)
    return {
        "qkv": _stacked(keys, keys, values, values, each, each),
        "conv": replace(_stacked(keys, keys, values), axis=1),
        "decay_rate": _stacked(each),
        "step_bias": _stacked(each),
    }


def _mlp_cuts(mlp: Mlp, format: Format | None, rank: int, ranks: int) -> dict[str, Cut]:
    share = width_share(mlp.intermediate, format, rank, ranks)
    return {"gate_up": _stacked(*[(share, mlp.intermediate)] * 2), "down": Cut(1, [share])}


def _all(rows: int) -> tuple[Share, int]:
    return Share(0, rows, rows), rows


def _stacked(*blocks: tuple[Share, int]) -> Cut:
    """For blocks of rows that follow each other: a rank's share of each, and the block's length."""
    shares, at = [], 0
    for share, length in blocks:
        shares.append(Share(at + share.start, at + share.stop, share.size))
        at += length
    return Cut(0, shares)
