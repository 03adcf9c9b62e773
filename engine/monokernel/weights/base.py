"""The tensors of a model, handed over a piece at a time so that no backend holds them twice."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ..model.spec import ModelSpec
from .formats.banded import Coded
from .formats.matrix import Quantised

MATRICES = ("qkv", "out", "gate_up", "down")  # The fields that every Layer has for a matrix.
QUANTISABLE = (*MATRICES, "q_up")
_ALWAYS_FP32 = ("decay_rate", "step_bias", "choice_bias", "router_norm")


def matrices_at(spec: ModelSpec, layer: int) -> tuple[str, ...]:
    """The QUANTISABLE matrices that a layer has: a routed one may leave its MLP's to the experts."""
    return tuple(name for name in spec.layers[layer].matrices(spec.hidden) if name in QUANTISABLE)


def dtype_of(spec: ModelSpec, field: str, dtype: torch.dtype) -> torch.dtype:
    """Of a field of `Layer`, or the "final_norm", in a model that runs in `dtype`."""
    wide = field in _ALWAYS_FP32 or (spec.fp32_norms and field.endswith("_norm"))
    return torch.float32 if wide else dtype


@dataclass(frozen=True)
class Layer:
    """Matrices are [outputs, inputs]. A field is None where the spec has no such part.

    In a routed layer `gate_up` and `down` are the shared expert's, or empty, and their biases have a row for each
    expert. `LayerSpec.matrices` and `LayerSpec.vectors` give the shapes, and `dtype_of` the dtypes.
    """

    attention_norm: Tensor
    qkv: Tensor  # The mixer's spec gives the order of its rows.
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # Gate rows, then up rows.
    down: Tensor
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    q_norm: Tensor | None = None  # With latent attention, these two are the latents' norms.
    k_norm: Tensor | None = None
    router: Tensor | None = None  # [experts, hidden]. Never quantised, so it counts as a vector.
    router_bias: Tensor | None = None
    sinks: Tensor | None = None  # One for each head.
    attention_out_norm: Tensor | None = None
    mlp_out_norm: Tensor | None = None
    residual_scale: Tensor | None = None
    # Of latent attention. The last two are never quantised, so they count as vectors.
    q_up: Tensor | None = None
    k_up: Tensor | None = None
    v_up: Tensor | None = None
    # Of a delta net.
    conv: Tensor | None = None  # [position, channel]. The last position is the current token's.
    decay_rate: Tensor | None = None  # A head's matrix is multiplied by exp(-decay_rate * softplus(step + step_bias)).
    step_bias: Tensor | None = None
    head_norm: Tensor | None = None
    # Of sigmoid routing.
    choice_bias: Tensor | None = None
    # Of experts that are `apart`.
    router_norm: Tensor | None = None
    experts_norm: Tensor | None = None
    expert_scales: Tensor | None = None
    experts_out_norm: Tensor | None = None
    shared_out_norm: Tensor | None = None

    @classmethod
    def without_matrices(cls, vectors: Mapping[str, Tensor]) -> "Layer":
        """Such as the norms and biases that go with quantised matrices. The MATRICES that it lacks are empty."""
        return cls(**{**dict.fromkeys(MATRICES, torch.empty(0, 0)), **vectors})

    def widened(self) -> "Layer":
        return Layer(**{name: part.float() for name, part in vars(self).items() if part is not None})

    def vectors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if part is not None and name not in QUANTISABLE}


class Weights(Protocol):
    """Every call reads its tensors afresh, and returns them on `device` as `dtype`, but see `dtype_of`."""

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

    The kernel takes the codes. Other backends take the plain matrices that they stand for, and so are its reference.
    """

    spec: ModelSpec

    @abstractmethod
    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor: ...

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, Mapping[str, Coded]]:
        """A layer's vectors, and `matrices_at` it by name. Only with a `layer_format`. `dtype` has 16 bits."""
        raise NotImplementedError

    def quantised_expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> Mapping[str, Coded]:
        """Only where the spec's experts have a format."""
        raise NotImplementedError

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        """Only where the spec has a `head_format`."""
        raise NotImplementedError

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        layer, matrices = self.quantised_layer(index, device, self._narrow(dtype))
        parts = layer.vectors() | {name: matrix.dequantise(dtype) for name, matrix in matrices.items()}
        return replace(layer, **{name: part.to(dtype_of(self.spec, name, dtype)) for name, part in parts.items()})

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        matrices = self.quantised_expert(layer, index, device, self._narrow(dtype))
        return {name: matrix.dequantise(dtype) for name, matrix in matrices.items()}

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.quantised_head(device, self._narrow(dtype)).dequantise(dtype)

    def _narrow(self, dtype: torch.dtype) -> torch.dtype:
        """A backend that works in FP32 still gets the values that the kernel would compute."""
        if dtype != torch.float32:
            return dtype
        return torch.float16 if self.spec.dtype == "float16" else torch.bfloat16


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

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        if self.spec.experts and self.spec.experts.format:
            return super().expert(layer, index, device, dtype)
        return self._rest.expert(layer, index, device, dtype)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return super().head(device, dtype) if self.spec.head_format else self._rest.head(device, dtype)


def expert_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    assert spec.experts is not None
    return spec.experts.matrices(spec.hidden)
