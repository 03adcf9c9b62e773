"""Random weights in a model's shape, for timing it without a download."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ..model.spec import MX_GROUP, Attention, ModelSpec
from .base import Layer, PartlyQuantised, dtype_of, expert_shapes
from .formats import mxfp4
from .formats.matrix import Quantised

_E2M1_SIZE = 2.93  # The root mean square of MXFP4's sixteen values.
# Means and deviations. A delta net's heads remember for some ten to some hundred tokens.
_SPREADS = {"sinks": (1.0, 1.0), "conv": (0.0, 0.5), "step_bias": (-3.0, 1.0), "choice_bias": (0.0, 0.02)}


@dataclass(frozen=True)
class RandomWeights:
    """Seeded noise in a model's shape, made on the device. It times like the real model and says nothing."""

    spec: ModelSpec
    seed: int = 0

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        spec, noise = self.spec, self._noise(-1, device, dtype)
        if spec.experts is None or spec.tied:
            return noise.matrix(spec.vocab, spec.hidden)
        # Layer by layer, attention draws all tokens' residuals toward their mean, until every token activates the same
        # experts. An embedding that grows with the depth keeps its own against that.
        return noise.normal((spec.vocab, spec.hidden), 0.0, len(spec.layers) / 6)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        spec, noise = self.spec, self._noise(index, device, dtype)
        shapes = spec.layers[index].vectors(spec.hidden) | spec.layers[index].matrices(spec.hidden)
        names = (field.name for field in fields(Layer) if field.name in shapes)
        parts = {name: noise.part(name, shapes[name]).to(dtype_of(spec, name, dtype)) for name in names}
        if isinstance(mixer := spec.layers[index].mixer, Attention) and mixer.scale and mixer.qk_norm:
            parts["q_norm"] /= mixer.scale * mixer.head_dim**0.5  # Larger scores would magnify every rounding error.
        return Layer.without_matrices(parts)

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        if self.spec.experts and self.spec.experts.format == "mxfp4":
            return RandomMxfp4(self).expert(layer, index, device, dtype)
        noise = self._noise(layer, device, dtype, index)
        return {name: noise.matrix(*shape) for name, shape in expert_shapes(self.spec).items()}

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._noise(-2, device, dtype).norm(self.spec.hidden).to(dtype_of(self.spec, "final_norm", dtype))

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._noise(-1 if self.spec.tied else -3, device, dtype).matrix(self.spec.vocab, self.spec.hidden)

    def _noise(self, part: int, device: torch.device, dtype: torch.dtype, expert: int = -1) -> "_Noise":
        return _Noise(torch.Generator(device).manual_seed(self.seed * 4096 + part + 3 + (expert + 1) * 2**20), dtype)


class RandomMxfp4(PartlyQuantised):
    """The codes behind the experts of `RandomWeights`, where their format is MXFP4."""

    _rest: RandomWeights

    def quantised_expert(
        self, layer: int, index: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Quantised]:
        noise = self._rest._noise(layer, device, dtype, index)
        return {name: noise.mxfp4(*shape) for name, shape in expert_shapes(self.spec).items()}


@dataclass(frozen=True)
class _Noise:
    generator: torch.Generator
    dtype: torch.dtype

    def matrix(self, rows: int, columns: int) -> Tensor:
        return self.normal((rows, columns), 0.0, columns**-0.5)

    def norm(self, size: int) -> Tensor:
        return self.normal((size,), 1.0, 0.1)

    def part(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A field of `Layer`."""
        if name in _SPREADS:
            return self.normal(shape, *_SPREADS[name])
        if name.endswith("_bias"):
            return self.normal(shape, 0.0, 0.1)
        return self.matrix(*shape) if len(shape) == 2 else self.norm(*shape)

    def mxfp4(self, rows: int, columns: int) -> Quantised:
        """About as large as a `matrix`."""
        low = 127 + math.floor(math.log2(columns**-0.5 / _E2M1_SIZE))
        return mxfp4.from_exponents(
            self._bytes(rows, columns, 0, 16), self._bytes(rows, columns // MX_GROUP, low, low + 2)
        )

    def _bytes(self, rows: int, columns: int, start: int, stop: int) -> Tensor:
        empty = torch.empty(rows, columns, dtype=torch.uint8, device=self.generator.device)
        return empty.random_(start, stop, generator=self.generator)

    def normal(self, shape: tuple[int, ...], mean: float, std: float) -> Tensor:
        empty = torch.empty(shape, dtype=self.dtype, device=self.generator.device)
        return empty.normal_(mean, std, generator=self.generator)
