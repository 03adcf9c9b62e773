"""Holds a model in the kernel's layout, and lends one layer at a time back to PyTorch."""

from dataclasses import fields

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Progress
from ..weights import Layer, Weights
from .arguments import Repack
from .plan import Plan
from .runtime import Runtime
from .source import repack_program


class PackedModel:
    def __init__(self, weights: Weights, plan: Plan, runtime: Runtime, progress: Progress) -> None:
        spec, device = plan.spec, runtime.device
        self.plan = plan
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self._repack = runtime.compile(repack_program(plan))
        self.streams = torch.empty(plan.stream_bytes, dtype=torch.uint8, device=device)
        self.vectors = torch.zeros(spec.layers, sum(_vector_sizes(plan).values()), dtype=self.dtype, device=device)

        self.final_norm = self._padded(weights.final_norm(device, self.dtype))
        if not spec.tied:
            self._move(self._padded(weights.head(device, self.dtype)), spec.layers, pack=True)
        self.embedding = self._padded(weights.embedding(device, self.dtype))
        if spec.tied:
            self._move(self.embedding, spec.layers, pack=True)

        # One layer in row-major order, padded as the kernel's is. Every layer passes through it, in and out.
        self._matrices = torch.zeros(plan.layer_values, dtype=self.dtype, device=device)
        self._vectors = torch.zeros_like(self.vectors[0])
        self.layer = _views(plan, self._matrices, self._vectors)
        for index in range(spec.layers):
            _copy_layer(weights.layer(index, device, self.dtype), self.layer)
            self._move(self._matrices, index, pack=True)
            self.vectors[index] = self._vectors
            progress("Packing weights", index + 1, spec.layers)

    def unpack(self, index: int) -> None:
        """Make `self.layer` this layer."""
        self._move(self._matrices, index, pack=False)
        self._vectors.copy_(self.vectors[index])

    def _move(self, plain: Tensor, layer: int, pack: bool) -> None:
        self._repack(Repack(self.streams.data_ptr(), plain.data_ptr(), layer, pack))

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = self.plan.hidden - self.plan.spec.hidden
        return F.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def _vector_sizes(plan: Plan) -> dict[str, int]:
    """LayerVectors, of kernels/layout.cuh."""
    hidden, spec = plan.hidden, plan.spec
    norms = {"attention_norm": hidden, "mlp_norm": hidden}
    biases = {"qkv_bias": spec.qkv_dim, "out_bias": hidden, "gate_up_bias": 2 * plan.intermediate, "down_bias": hidden}
    return {**norms, **biases, "q_norm": spec.head_dim, "k_norm": spec.head_dim}


def _views(plan: Plan, matrices: Tensor, vectors: Tensor) -> Layer:
    """The hidden size's padding is cut off, since a norm would count it. The MLP's stays, and adds zeros."""
    spec, hidden, sizes = plan.spec, plan.spec.hidden, _vector_sizes(plan)
    flat = matrices.split([rows * columns for rows, columns in plan.layer_shapes])
    qkv, out, gate_up, down = (part.view(shape) for part, shape in zip(flat, plan.layer_shapes, strict=True))
    vector = dict(zip(sizes, vectors.split(list(sizes.values())), strict=True))
    return Layer(
        attention_norm=vector["attention_norm"][:hidden],
        qkv=qkv[:, :hidden],
        out=out[:hidden],
        mlp_norm=vector["mlp_norm"][:hidden],
        gate_up=gate_up[:, :hidden],
        down=down[:hidden],
        qkv_bias=vector["qkv_bias"] if spec.qkv_bias else None,
        out_bias=vector["out_bias"][:hidden] if spec.out_bias else None,
        gate_up_bias=vector["gate_up_bias"] if spec.mlp_bias else None,
        down_bias=vector["down_bias"][:hidden] if spec.mlp_bias else None,
        q_norm=vector["q_norm"] if spec.qk_norm else None,
        k_norm=vector["k_norm"] if spec.qk_norm else None,
    )


def _copy_layer(source: Layer, target: Layer) -> None:
    for name in (field.name for field in fields(Layer)):
        given, room = getattr(source, name), getattr(target, name)
        if given is None:
            continue
        if name.startswith("gate_up"):  # Each half has its own padding.
            given, room = given.unflatten(0, (2, -1)), room.unflatten(0, (2, -1))
        room[tuple(slice(size) for size in given.shape)] = given
