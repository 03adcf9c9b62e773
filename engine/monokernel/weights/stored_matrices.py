"""A file's projections as the kernel's matrices: each in the format that it is stored in, or else in 16 bits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from ..model.spec import OF_EXPERTS, Format, Formats, ModelSpec
from .arrange import arrange_quantised
from .base import Layer, PartlyQuantised, Weights
from .formats.banded import Band, Coded, join
from .formats.matrix import Quantised
from .names import Names, Projection, Projections


class StoredMatrices(Protocol):
    def format(self, projection: Projection) -> Format | None:
        """The kernel's that holds it as it is stored."""
        ...

    def widened_type(self, projection: Projection) -> str | None:
        """What to call it if it has to be widened. None where it is not quantised."""
        ...

    def matrix(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> Quantised: ...

    def widen(self, projection: Projection, device: torch.device) -> Tensor:
        """Not yet rounded. It may be a view of the file."""
        ...


def head_of(spec: ModelSpec) -> Projection:
    return Projection(spec.names.embedding if spec.tied else spec.names.head, spec.vocab, spec.hidden)


def choose_formats(
    spec: ModelSpec, names: Names, stored: StoredMatrices
) -> tuple[list[dict[str, Formats]], list[Projection]]:
    """For `ModelSpec.with_formats`; and the projections that are quantised, but have to be widened."""
    layers, widened = [], list[Projection]()
    for index, layer in enumerate(spec.layers):
        layers.append(formats := dict[str, Formats]())
        for name, stacked in _by_matrix(spec, names, index):
            formats[name] = layer.stacked(name, [stored.format(each) for each in stacked])
            plain = (each for each in stacked if not (any(formats[name]) and stored.format(each)))
            widened += filter(stored.widened_type, plain)
    return layers, widened


def describe_widened(projections: Iterable[Projection], stored: StoredMatrices) -> str | None:
    """For `ModelSpec.partly_widened`."""
    counts, weights = Counter[str | None](), 0
    for projection in projections:
        counts[stored.widened_type(projection)] += 1
        weights += projection.rows * projection.columns
    kinds = ", ".join(f"{count:,} in {kind}" for kind, count in counts.most_common())
    return f"{counts.total():,} of the matrices ({kinds}), with {weights:,} weights" if counts else None


def _by_matrix(spec: ModelSpec, names: Names, index: int) -> Iterator[tuple[str, list[Projection]]]:
    """All of a layer's experts count as one."""
    layer = spec.layers[index]
    yield from ((name, own) for name, own in names.layer(index).items() if name in layer.matrices(spec.hidden))
    experts = [names.expert(index, expert) for expert in range(layer.experts.count if layer.experts else 0)]
    for name in experts[0] if experts else ():
        yield OF_EXPERTS + name, [projection for expert in experts for projection in expert[name]]


class QuantisedCheckpoint(PartlyQuantised):
    """`rest` has the vectors, and the layers' matrices, the experts or the head wherever the spec has no format."""

    def __init__(self, rest: Weights, names: Names, stored: StoredMatrices) -> None:
        super().__init__(rest)
        self._names, self._stored = names, stored

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, Mapping[str, Coded]]:
        matrices = self._matrices(index, "", self._names.layer(index), device, dtype)
        return arrange_quantised(self.spec, index, self._rest.layer(index, device, dtype), matrices)

    def quantised_expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> Mapping[str, Coded]:
        return self._matrices(layer, OF_EXPERTS, self._names.expert(layer, index), device, dtype)

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        return self._stored.matrix(head_of(self.spec), device, dtype)

    def _matrices(
        self, layer: int, prefix: str, projections: Projections, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Coded]:
        def read(name: str, projection: Projection) -> Band:
            if any(self.spec.formats_of(self.spec.layers[layer], prefix + name)) and self._stored.format(projection):
                return self._stored.matrix(projection, device, dtype)
            return self._stored.widen(projection, device).to(device, dtype, copy=True)

        return {name: join(read(name, each) for each in stacked) for name, stacked in projections.items()}
