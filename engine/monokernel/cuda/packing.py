"""Holds a model in the kernel's layout, and lends one layer at a time back to PyTorch."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Progress
from ..formats.matrix import Quantised
from ..spec import GROUP
from ..weights import MATRICES, Layer, QuantisedWeights, Weights
from .arguments import Repack
from .plan import Plan
from .runtime import Runtime
from .source import repack_program

Shapes = Mapping[str, tuple[int, int]]


class PackedModel:
    def __init__(self, weights: Weights, plan: Plan, runtime: Runtime, progress: Progress) -> None:
        spec, device = plan.spec, runtime.device
        self.plan = plan
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self._repack = runtime.compile(repack_program(plan))
        self.streams = torch.empty(plan.stream_bytes, dtype=torch.uint8, device=device)
        self.final_norm = self._padded(weights.final_norm(device, self.dtype))

        # The head goes first, so that its plain copy is gone before the embedding arrives.
        if isinstance(weights, QuantisedWeights) and spec.head_format:
            head = {"head": weights.quantised_head(device, self.dtype)}
            self._pack_codes(head, {"head": (spec.vocab, plan.hidden)}, spec.layers)
            del head
        elif not spec.tied:
            self._move([self._padded(weights.head(device, self.dtype))], spec.layers, pack=True)
        self.embedding = self._padded(weights.embedding(device, self.dtype))
        if spec.tied:
            self._move([self.embedding], spec.layers, pack=True)

        # One layer in 16 bits and plain rows, padded as the kernel's is.
        shapes, sizes = dict(zip(MATRICES, plan.layer_shapes, strict=True)), _vector_sizes(plan)
        self._matrices = torch.zeros(plan.layer_values, dtype=self.dtype, device=device)
        self._vectors = torch.zeros(sum(sizes.values()), dtype=self.dtype, device=device)
        self.vectors = self._vectors.repeat(spec.layers, 1)
        room = _split(self._matrices, shapes) | dict(
            zip(sizes, torch.split(self._vectors, [*sizes.values()]), strict=True)
        )
        self.layer = _unpadded(plan, room)
        for index in range(spec.layers):
            if isinstance(weights, QuantisedWeights):
                layer, codes = weights.quantised_layer(index, device, self.dtype)
                self._pack_codes(codes, shapes, index)
            else:
                layer = weights.layer(index, device, self.dtype)
                _fill(room, {name: getattr(layer, name) for name in MATRICES})
                self._move([self._matrices], index, pack=True)
            _fill(room, layer.vectors())
            self.vectors[index] = self._vectors
            del layer
            progress("Packing weights", index + 1, spec.layers)

    def unpack(self, index: int) -> None:
        """Make `self.layer` this layer."""
        self._move([self._matrices], index, pack=False)
        self._vectors.copy_(self.vectors[index])

    def _pack_codes(self, matrices: Mapping[str, Quantised], shapes: Shapes, layer: int) -> None:
        """Padding rows get a scale of 0, and padding columns meet inputs of 0."""
        plain = []
        for field, width in (("codes", 1), ("scales", GROUP), ("zeros", GROUP)):
            parts = {name: getattr(matrix, field) for name, matrix in matrices.items()}
            if (example := next(iter(parts.values()))) is not None:
                sized = {name: (rows, columns // width) for name, (rows, columns) in shapes.items()}
                plain.append(example.new_zeros(sum(rows * columns for rows, columns in sized.values())))
                _fill(_split(plain[-1], sized), parts)
        self._move(plain, layer, pack=True)

    def _move(self, plain: Sequence[Tensor], layer: int, pack: bool) -> None:
        """`plain` is kernels/formats/dense.cuh's PlainRows, as far as the format has them."""
        addresses = [tensor.data_ptr() for tensor in plain]
        self._repack(Repack(self.streams.data_ptr(), *addresses, layer=layer, pack=pack))

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = self.plan.hidden - self.plan.spec.hidden
        return F.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def _vector_sizes(plan: Plan) -> dict[str, int]:
    """LayerVectors, of kernels/layout.cuh."""
    hidden, spec = plan.hidden, plan.spec
    norms = {"attention_norm": hidden, "mlp_norm": hidden}
    biases = {"qkv_bias": spec.qkv_dim, "out_bias": hidden, "gate_up_bias": 2 * plan.intermediate, "down_bias": hidden}
    return {**norms, **biases, "q_norm": spec.head_dim, "k_norm": spec.head_dim}


def _split(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    parts = torch.split(flat, [rows * columns for rows, columns in shapes.values()])
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _fill(rooms: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        room = rooms[name]
        if name.startswith("gate_up"):  # Each half has its own padding.
            part, room = torch.unflatten(part, 0, (2, -1)), torch.unflatten(room, 0, (2, -1))
        room[tuple(slice(size) for size in part.shape)] = part


def _unpadded(plan: Plan, room: Mapping[str, Tensor]) -> Layer:
    """The hidden size's padding is cut off, since a norm would count it. The MLP's stays, and adds zeros."""
    spec, hidden = plan.spec, plan.spec.hidden
    return Layer(
        attention_norm=room["attention_norm"][:hidden],
        qkv=room["qkv"][:, :hidden],
        out=room["out"][:hidden],
        mlp_norm=room["mlp_norm"][:hidden],
        gate_up=room["gate_up"][:, :hidden],
        down=room["down"][:hidden],
        qkv_bias=room["qkv_bias"] if spec.qkv_bias else None,
        out_bias=room["out_bias"][:hidden] if spec.out_bias else None,
        gate_up_bias=room["gate_up_bias"] if spec.mlp_bias else None,
        down_bias=room["down_bias"][:hidden] if spec.mlp_bias else None,
        q_norm=room["q_norm"] if spec.qk_norm else None,
        k_norm=room["k_norm"] if spec.qk_norm else None,
    )
