"""The stored tensors behind each part of a layer, by the names that its family gives."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.spec import Mlp, ModelSpec
from .safetensors_io import Shape, Stored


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
        return tensors[self.name(part)].read()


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


Projections = dict[str, list[Projection]]  # For each matrix, the ones that are stacked to make it.


class Names:
    def __init__(self, spec: ModelSpec, stored: Iterable[str]) -> None:
        self._spec, self._names = spec, spec.names
        fused = f".{spec.names.experts}.gate_up_proj"
        self._fused = spec.names.interleaved_experts or any(fused in name for name in stored)

    def layer(self, index: int) -> Projections:
        names, hidden, layer = self._names, self._spec.hidden, self._spec.layers[index]
        mixer = layer.attention
        qkv = zip(names.qkv, (mixer.q_dim, mixer.kv_dim, mixer.kv_dim), strict=True)
        found = {
            "qkv": [Projection(names.in_layer(index, module), rows, hidden, mixer.qkv_bias) for module, rows in qkv],
            "out": [Projection(names.in_layer(index, names.out), hidden, mixer.q_dim, mixer.out_bias)],
        }
        return found if layer.experts else found | self._mlp(names.in_layer(index, names.mlp), layer.ffn)

    def expert(self, layer: int, index: int) -> Projections:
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
        """The fields of `Layer` that are one stored tensor each."""
        names, hidden, layer = self._names, self._spec.hidden, self._spec.layers[index]
        norms = dict.fromkeys(("attention_norm", "mlp_norm"), hidden)
        if layer.attention.qk_norm:
            norms |= dict.fromkeys(("q_norm", "k_norm"), layer.attention.head_dim)
        found: dict[str, tuple[str, Shape]] = {
            field: (f"{names.in_layer(index, getattr(names, field))}.weight", (size,)) for field, size in norms.items()
        }
        if layer.attention.sinks:
            found["sinks"] = names.in_layer(index, names.sinks), (layer.attention.heads,)
        if experts := layer.experts:
            found["router"] = f"{self.router(index)}.weight", (experts.count, hidden)
            if experts.router_bias:
                found["router_bias"] = f"{self.router(index)}.bias", (experts.count,)
        return found

    def projections(self) -> Iterator[tuple[Projection, bool]]:
        """Every stored one, once, and whether it is quantised."""
        for index, layer in enumerate(self._spec.layers):
            yield from _each(self.layer(index), self._spec.layer_format is not None)
            if experts := layer.experts:
                for expert in range(1 if self._fused else experts.count):
                    yield from _each(self.expert(index, expert), experts.format is not None)

    def _mlp(self, module: str, ffn: Mlp) -> Projections:
        hidden, width = self._spec.hidden, ffn.intermediate
        return {
            "gate_up": [Projection(f"{module}.{name}", width, hidden, ffn.bias) for name in self._names.gate_up],
            "down": [Projection(f"{module}.{self._names.down}", hidden, width, ffn.bias)],
        }


def _each(projections: Projections, quantised: bool) -> Iterator[tuple[Projection, bool]]:
    return ((projection, quantised) for stacked in projections.values() for projection in stacked)
