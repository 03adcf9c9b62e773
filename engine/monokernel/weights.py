"""The tensors of a model, handed over a piece at a time so that no backend holds them twice."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from .formats.matrix import Quantised
from .spec import ModelSpec

MATRICES = ("qkv", "out", "gate_up", "down")


@dataclass(frozen=True)
class Layer:
    """Matrices are [outputs, inputs]. A field is None where the spec has no such part."""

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

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The LM head. When `spec.tied`, it equals the embedding, and callers need not read it."""
        ...


class QuantisedWeights(ABC):
    """The `Weights` whose spec has a `layer_format`.

    The kernel takes the codes. Other backends take the plain matrices that the codes stand for, and so are its twins.
    """

    spec: ModelSpec

    @abstractmethod
    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        """A layer's vectors, and its MATRICES by name. `dtype` has 16 bits."""

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        """Only where the spec has a `head_format`."""
        raise NotImplementedError

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        layer, matrices = self.quantised_layer(index, device, self._narrow(dtype))
        parts = layer.vectors() | {name: matrix.dequantise() for name, matrix in matrices.items()}
        return replace(layer, **{name: part.to(dtype) for name, part in parts.items()})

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
        return self._noise(-1, device, dtype).matrix(self.spec.vocab, self.spec.hidden)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        spec, noise = self.spec, self._noise(index, device, dtype)
        return Layer(
            attention_norm=noise.norm(spec.hidden),
            qkv=noise.matrix(spec.qkv_dim, spec.hidden),
            out=noise.matrix(spec.hidden, spec.q_dim),
            mlp_norm=noise.norm(spec.hidden),
            gate_up=noise.matrix(2 * spec.intermediate, spec.hidden),
            down=noise.matrix(spec.hidden, spec.intermediate),
            qkv_bias=noise.bias(spec.qkv_dim) if spec.qkv_bias else None,
            out_bias=noise.bias(spec.hidden) if spec.out_bias else None,
            gate_up_bias=noise.bias(2 * spec.intermediate) if spec.mlp_bias else None,
            down_bias=noise.bias(spec.hidden) if spec.mlp_bias else None,
            q_norm=noise.norm(spec.head_dim) if spec.qk_norm else None,
            k_norm=noise.norm(spec.head_dim) if spec.qk_norm else None,
        )

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._noise(-2, device, dtype).norm(self.spec.hidden)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._noise(-1 if self.spec.tied else -3, device, dtype).matrix(self.spec.vocab, self.spec.hidden)

    def _noise(self, part: int, device: torch.device, dtype: torch.dtype) -> "_Noise":
        return _Noise(torch.Generator(device).manual_seed(self.seed * 4096 + part + 3), dtype)


@dataclass(frozen=True)
class _Noise:
    generator: torch.Generator
    dtype: torch.dtype

    def matrix(self, rows: int, columns: int) -> Tensor:
        return self._normal((rows, columns), 0.0, columns**-0.5)

    def norm(self, size: int) -> Tensor:
        return self._normal((size,), 1.0, 0.1)

    def bias(self, size: int) -> Tensor:
        return self._normal((size,), 0.0, 0.1)

    def _normal(self, shape: tuple[int, ...], mean: float, std: float) -> Tensor:
        empty = torch.empty(shape, dtype=self.dtype, device=self.generator.device)
        return empty.normal_(mean, std, generator=self.generator)
