"""The tensors of a model, handed over a piece at a time so that no backend holds them twice."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from .formats import mxfp4
from .formats.matrix import Quantised
from .spec import MX_GROUP, ModelSpec

MATRICES = ("qkv", "out", "gate_up", "down")
_E2M1_SIZE = 2.93  # The root mean square of MXFP4's sixteen values.


def matrices_at(spec: ModelSpec, layer: int) -> tuple[str, ...]:
    """The MATRICES that a layer has: a routed one leaves the last two to its experts."""
    return MATRICES[:2] if spec.experts_at(layer) else MATRICES


@dataclass(frozen=True)
class Layer:
    """Matrices are [outputs, inputs]. A field is None where the spec has no such part.

    In a routed layer `gate_up` and `down` are empty, and their biases have a row for each expert.
    """

    attention_norm: Tensor
    qkv: Tensor  # Query rows, then key rows, then value rows.
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # Gate rows, then up rows.
    down: Tensor
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    router: Tensor | None = None  # [experts, hidden]. Never quantised, so it counts as a vector.
    router_bias: Tensor | None = None
    sinks: Tensor | None = None  # One for each head.

    @classmethod
    def without_matrices(cls, vectors: Mapping[str, Tensor]) -> "Layer":
        """The norms and biases that go with quantised matrices. Its own matrices are empty."""
        return cls(**dict.fromkeys(MATRICES, torch.empty(0, 0)), **vectors)

    def vectors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if part is not None and name not in MATRICES}


class Weights(Protocol):
    """Every call reads its tensors afresh, and returns them on `device` as `dtype`."""

    @property
    def spec(self) -> ModelSpec: ...

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer: ...

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """One expert's "gate_up" and "down", laid out as in `Layer`."""
        ...

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The LM head. When `spec.tied`, it equals the embedding, and callers need not read it."""
        ...


class QuantisedWeights(ABC):
    """The `Weights` whose spec has a `format`.

    The kernel takes the codes. Other backends take the plain matrices that the codes stand for, and so are its twins.
    """

    spec: ModelSpec

    @abstractmethod
    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        """A layer's vectors, and `matrices_at` it by name. Only with a `layer_format`. `dtype` has 16 bits."""
        raise NotImplementedError

    def quantised_expert(
        self, layer: int, index: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Quantised]:
        """Only where the spec's experts have a format."""
        raise NotImplementedError

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        """Only where the spec has a `head_format`."""
        raise NotImplementedError

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        layer, matrices = self.quantised_layer(index, device, self._narrow(dtype))
        parts = layer.vectors() | {name: matrix.dequantise() for name, matrix in matrices.items()}
        return replace(layer, **{name: part.to(dtype) for name, part in parts.items()})

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        matrices = self.quantised_expert(layer, index, device, self._narrow(dtype))
        return {name: matrix.dequantise().to(dtype) for name, matrix in matrices.items()}

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.quantised_head(device, self._narrow(dtype)).dequantise().to(dtype)

    def _narrow(self, dtype: torch.dtype) -> torch.dtype:
        """A backend that works in FP32 still gets the values that the kernel would compute."""
        if dtype != torch.float32:
            return dtype
        return torch.float16 if self.spec.dtype == "float16" else torch.bfloat16


@dataclass(frozen=True)
class RandomWeights:
    """Seeded noise in a model's shape, made on the device. It times like the real model and says nothing."""

    spec: ModelSpec
    seed: int = 0

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        spec, noise = self.spec, self._noise(-1, device, dtype)
        if spec.experts is None or spec.tied:
            return noise.matrix(spec.vocab, spec.hidden)
        # Layer by layer, attention draws all tokens' residuals toward their mean, until every token wakes the same
        # experts. An embedding that grows with the depth keeps its own against that.
        return noise.normal((spec.vocab, spec.hidden), 0.0, spec.layers / 6)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        spec, noise = self.spec, self._noise(index, device, dtype)
        experts, none = spec.experts_at(index), torch.empty(0, 0)
        each, width = ((experts.count,), experts.intermediate) if experts else ((), spec.intermediate)
        return Layer(
            attention_norm=noise.norm(spec.hidden),
            qkv=noise.matrix(spec.qkv_dim, spec.hidden),
            out=noise.matrix(spec.hidden, spec.q_dim),
            mlp_norm=noise.norm(spec.hidden),
            gate_up=none if experts else noise.matrix(2 * width, spec.hidden),
            down=none if experts else noise.matrix(spec.hidden, width),
            qkv_bias=noise.bias(spec.qkv_dim) if spec.qkv_bias else None,
            out_bias=noise.bias(spec.hidden) if spec.out_bias else None,
            gate_up_bias=noise.bias(*each, 2 * width) if spec.mlp_bias else None,
            down_bias=noise.bias(*each, spec.hidden) if spec.mlp_bias else None,
            q_norm=noise.norm(spec.head_dim) if spec.qk_norm else None,
            k_norm=noise.norm(spec.head_dim) if spec.qk_norm else None,
            router=noise.matrix(experts.count, spec.hidden) if experts else None,
            router_bias=noise.bias(experts.count) if experts and experts.router_bias else None,
            sinks=noise.normal((spec.heads,), 1.0, 1.0) if spec.sinks else None,
        )

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        if self.spec.experts and self.spec.experts.format == "mxfp4":
            return RandomMxfp4(self).expert(layer, index, device, dtype)
        noise = self._noise(layer, device, dtype, index)
        return {name: noise.matrix(*shape) for name, shape in expert_shapes(self.spec).items()}

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._noise(-2, device, dtype).norm(self.spec.hidden)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._noise(-1 if self.spec.tied else -3, device, dtype).matrix(self.spec.vocab, self.spec.hidden)

    def _noise(self, part: int, device: torch.device, dtype: torch.dtype, expert: int = -1) -> "_Noise":
        return _Noise(torch.Generator(device).manual_seed(self.seed * 4096 + part + 3 + (expert + 1) * 2**20), dtype)


class PartlyQuantised(QuantisedWeights):
    """Takes from `rest` whatever its spec leaves unquantised."""

    def __init__(self, rest: Weights) -> None:
        self._rest, self.spec = rest, rest.spec

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._rest.embedding(device, dtype)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        return super().layer(index, device, dtype) if self.spec.layer_format else self._rest.layer(index, device, dtype)

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._rest.final_norm(device, dtype)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return super().head(device, dtype) if self.spec.head_format else self._rest.head(device, dtype)


class RandomMxfp4(PartlyQuantised):
    """The codes behind the experts of `RandomWeights`, where their format is MXFP4."""

    _rest: RandomWeights

    def quantised_expert(
        self, layer: int, index: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Quantised]:
        noise = self._rest._noise(layer, device, dtype, index)
        return {name: noise.mxfp4(*shape) for name, shape in expert_shapes(self.spec).items()}


def expert_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    assert spec.experts is not None
    return {"gate_up": (2 * spec.experts.intermediate, spec.hidden), "down": (spec.hidden, spec.experts.intermediate)}


@dataclass(frozen=True)
class _Noise:
    generator: torch.Generator
    dtype: torch.dtype

    def matrix(self, rows: int, columns: int) -> Tensor:
        return self.normal((rows, columns), 0.0, columns**-0.5)

    def norm(self, size: int) -> Tensor:
        return self.normal((size,), 1.0, 0.1)

    def bias(self, *shape: int) -> Tensor:
        return self.normal(shape, 0.0, 0.1)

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
