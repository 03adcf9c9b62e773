"""The stored tensors behind each part of a layer, by the names that its family gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..model.mixers import DeltaNet, LatentAttention
from ..model.spec import Mlp, ModelSpec
from .safetensors_io import Shape, Stored

_WITH_MATRICES = ("qkv_bias", "out_bias", "gate_up_bias", "down_bias")


@dataclass(frozen=True)
class Projection:
    """A stored matrix, with its bias or its scales."""

    module: str
    rows: int
    columns: int
    biased: bool = False

    def name(self, part: str) -> str:
        return f"{self.module}.{part}"

    def shape(self, part: str, shape: Shape) -> Shape:
        """As stored, for a part that has `shape` when read."""
        return shape

    def read(self, tensors: Mapping[str, Stored], part: str, device: torch.device) -> Tensor:
        """It may be a view of the file."""
        return tensors[self.name(part)].read(device)


@dataclass(frozen=True, kw_only=True)
class _Fused(Projection):
    """One expert's share of tensors that hold the whole layer's."""

    index: int
    count: int
    transposed: bool  # The plain weight is [inputs, outputs].
    interleaved: bool  # Gate and up rows alternate.

    def name(self, part: str) -> str:
        return self.module + f"_{part}".removeprefix("_weight")

    def shape(self, part: str, shape: Shape) -> Shape:
        return self.count, *(shape[::-1] if self.transposed and part == "weight" else shape)

    def read(self, tensors: Mapping[str, Stored], part: str, device: torch.device) -> Tensor:
        found = tensors[self.name(part)].row(self.index).read().to(device)  # A GPU reorders it far faster.
        found = found.T if self.transposed and part == "weight" else found
        return torch.cat([found[::2], found[1::2]]) if self.interleaved else found


@dataclass(frozen=True, kw_only=True)
class _Laned(Projection):
    """Stored as a matrix for each lane. Those are joined along `axis`."""

    lanes: int
    axis: int

    def shape(self, part: str, shape: Shape) -> Shape:
        return self.lanes, *(size // self.lanes if axis == self.axis else size for axis, size in enumerate(shape))

    def read(self, tensors: Mapping[str, Stored], part: str, device: torch.device) -> Tensor:
        return super().read(tensors, part, device).movedim(0, self.axis).flatten(self.axis, self.axis + 1)


Projections = dict[str, list[Projection]]  # For each matrix, the ones that are stacked to make it.
Change = Callable[[int, Projections, bool], Projections]  # Of a layer's, by its index; or with True, of its expert's.


class Names:
    def __init__(self, spec: ModelSpec, stored: Iterable[str]) -> None:
        self._spec, self._names = spec, spec.names
        fused = f".{spec.names.experts}.gate_up_proj"
        self._fused = spec.names.interleaved_experts or any(fused in name for name in stored)
        self._change: Change = lambda index, projections, of_expert: projections

    def changed(self, change: Change) -> "Names":
        names = copy(self)
        names._change = change
        return names

    def layer(self, index: int) -> Projections:
        return self._change(index, self._layer(index), False)

    def expert(self, layer: int, index: int) -> Projections:
        return self._change(layer, self._expert(layer, index), True)

    def _layer(self, index: int) -> Projections:
        names, hidden, layer = self._names, self._spec.hidden, self._spec.layers[index]
        mixer, own = layer.mixer, partial(self._projection, index)
        shapes = mixer.matrices(hidden)
        if isinstance(mixer, DeltaNet):
            rows = {"qkv": mixer.conv_dim, "z": mixer.out_dim, "b": mixer.value_heads, "a": mixer.value_heads}
            if names.grouped_delta_net:
                rows = {"qkvz": mixer.conv_dim + mixer.out_dim, "ba": 2 * mixer.value_heads}
            qkv = [own(f"linear_attn.in_proj_{part}", count, hidden) for part, count in rows.items()]
            found = {"qkv": qkv, "out": [own("linear_attn.out_proj", *shapes["out"])]}
        elif isinstance(mixer, LatentAttention):
            first = own(
                "self_attn.q_a_proj" if mixer.q_rank else "self_attn.q_proj", mixer.q_rank or mixer.q_dim, hidden
            )
            found = {
                "qkv": [first, own("self_attn.kv_a_proj_with_mqa", mixer.cached_values, hidden)],
                **({"q_up": [own("self_attn.q_b_proj", *shapes["q_up"])]} if mixer.q_rank else {}),
                "kv_up": [own("self_attn.kv_b_proj", mixer.heads * (mixer.plain_dim + mixer.value_dim), mixer.kv_rank)],
                "out": [own(names.out, *shapes["out"])],
            }
        else:
            sizes = [(1 + mixer.gated) * mixer.q_dim, mixer.kv_dim, *[mixer.kv_dim] * (not mixer.v_from_k)]
            qkv = [own(module, count, hidden, mixer.qkv_bias) for module, count in _parts(names.qkv, sizes)]
            found = {"qkv": qkv, "out": [own(names.out, *shapes["out"], mixer.out_bias)]}
        mlp = names.in_layer(index, names.shared if layer.experts else names.mlp)
        found |= self._mlp(mlp, layer.dense) if layer.dense else {}
        if not (lanes := self._spec.lanes):
            return found
        return {
            field: [_Laned(**vars(each), lanes=lanes.count, axis=int(field in ("out", "down"))) for each in stacked]
            for field, stacked in found.items()
        }

    def _expert(self, layer: int, index: int) -> Projections:
        experts, module = self._spec.layers[layer].experts, self._names.in_layer(layer, self._names.experts)
        assert experts is not None
        if not self._fused:
            return self._mlp(f"{module}.{index}", experts)
        return {
            field: [
                _Fused(
                    f"{module}.{field}_proj",
                    *shape,
                    experts.bias,
                    index=index,
                    count=experts.count,
                    transposed=self._names.interleaved_experts,
                    interleaved=self._names.interleaved_experts and field == "gate_up",
                )
            ]
            for field, shape in experts.matrices(self._spec.hidden).items()
        }

    def router(self, layer: int) -> str:
        return self._names.in_layer(layer, self._names.router)

    def vectors(self, index: int) -> dict[str, tuple[str, Shape]]:
        """The fields of `Layer` that are one stored tensor each, and the "shared_gate" that joins the router."""
        names, hidden, layer = self._names, self._spec.hidden, self._spec.layers[index]
        shapes = {field: shape for field, shape in layer.vectors(hidden).items() if field not in _WITH_MATRICES}
        if isinstance(layer.mixer, DeltaNet):
            shapes["conv"] = layer.mixer.conv_dim, 1, layer.mixer.conv_width
        if experts := layer.experts:
            shapes |= {"router": (experts.count, hidden)} | (
                {"shared_gate": (1, hidden)} if experts.shared_gate else {}
            )
        return {field: (names.in_layer(index, names.vector(field)), shape) for field, shape in shapes.items()}

    def projections(self) -> Iterator[tuple[Projection, bool]]:
        """Every stored one, once, and whether it is quantised."""
        for index, layer in enumerate(self._spec.layers):
            yield from _each(self.layer(index), self._spec.layer_format is not None)
            if experts := layer.experts:
                for expert in range(1 if self._fused else experts.count):
                    yield from _each(self.expert(index, expert), experts.format is not None)

    def _projection(self, layer: int, module: str, rows: int, columns: int, biased: bool = False) -> Projection:
        return Projection(self._names.in_layer(layer, module), rows, columns, biased)

    def _mlp(self, module: str, ffn: Mlp) -> Projections:
        hidden, width = self._spec.hidden, ffn.intermediate
        halves = _parts(self._names.gate_up, [width, width])
        return {
            "gate_up": [Projection(f"{module}.{name}", rows, hidden, ffn.bias) for name, rows in halves],
            "down": [Projection(f"{module}.{self._names.down}", hidden, width, ffn.bias)],
        }


def _parts(modules: tuple[str, ...], rows: list[int]) -> Iterable[tuple[str, int]]:
    """One module may hold them all."""
    return zip(modules, [sum(rows)] if len(modules) == 1 else rows, strict=False)


def _each(projections: Projections, quantised: bool) -> Iterator[tuple[Projection, bool]]:
    return ((projection, quantised) for stacked in projections.values() for projection in stacked)
