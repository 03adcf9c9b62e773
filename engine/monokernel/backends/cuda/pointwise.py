"""Prefill's stages, with the work between two GEMMs fused by kernels/pointwise.cuh, in layers of the usual sort."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.mixers import Attention, DeltaNet
from ...model.spec import LayerSpec, Mlp
from ...reference.activation import activate
from ...reference.model import attention_output
from .arguments import ACTIVATE, COMBINE, GATE_HEADS, MAKE_HEADS, NORMALISE, Pointwise
from .prefill_stages import PrefillStages, graphs_heads
from .ranks import Rank
from .sequence_buffers import address
from .source import pointwise_program


class FusedStages(PrefillStages):
    """For one rank, and a hidden size that is a multiple of 4."""

    def __init__(self, rank: Rank, most: int) -> None:
        super().__init__(rank, most)
        self._kernel = rank.runtime.compile(pointwise_program(rank.model.plan))

    def _before(self, kind: int, size: int) -> None:
        (spec, layer), inputs = self._kind(kind), self._inputs[kind]
        if graphs_heads(spec) and not _has_usual_heads(spec.attention):
            return super()._before(kind, size)
        projected = F.linear(self._normalise(spec, size, layer.attention_norm), layer.qkv, layer.qkv_bias)
        if not graphs_heads(spec):
            inputs[:size] = projected
            return None
        mixer, angles = spec.attention, self._angles_of(spec, size)
        sizes = {"columns": mixer.head_dim, "heads": mixer.heads, "kv_heads": mixer.kv_heads, "pitch": inputs.shape[1]}
        tensors = inputs, projected, angles, layer.q_norm, layer.k_norm
        return self._run(MAKE_HEADS, *tensors, rows=size, stride=angles.stride(0), eps=spec.rms_eps, **sizes)

    def _after(self, kind: int, size: int) -> None:
        spec, layer = self._kind(kind)
        if spec.output_norms or spec.scaled or (spec.experts and spec.experts.shared):
            return super()._after(kind, size)
        x = self._normalise(spec, size, layer.mlp_norm, self._project_out(kind, size))
        activation = partial(self._activate, spec.ffn)
        if self.experts and spec.experts:
            outputs, weights = self.experts.outputs(self._model.unpacked[kind], x, None, activation)
            sizes = {"columns": x.shape[1], "heads": outputs.shape[1], "stride": outputs.shape[2]}
            return self._run(COMBINE, None, outputs, self.residual, weights.float().contiguous(), rows=size, **sizes)
        activations = activation(F.linear(x, layer.gate_up, layer.gate_up_bias))
        self.residual[:size] += F.linear(activations, layer.down, layer.down_bias)
        return None

    def _activate(self, ffn: Mlp, gate_up: Tensor) -> Tensor:
        if ffn.activation != "silu" or ffn.gate_limit is not None:
            return activate(ffn, gate_up)
        activations = gate_up.new_empty(*gate_up.shape[:-1], columns := gate_up.shape[-1] // 2)
        self._run(ACTIVATE, activations, gate_up, rows=activations.numel() // columns, columns=columns)
        return activations

    def _project_out(self, kind: int, size: int) -> Tensor:
        spec, layer = self._kind(kind)
        if not isinstance(net := spec.mixer, DeltaNet):
            return super()._project_out(kind, size)
        gates = self._inputs[kind][:, net.conv_dim :]
        gated, sizes = gates.new_empty(size, net.out_dim), {"columns": net.value_dim, "heads": net.value_heads}
        tensors = gated, gates, self._mixed[kind], layer.head_norm
        self._run(GATE_HEADS, *tensors, rows=size, stride=gates.stride(0), eps=spec.rms_eps, **sizes)
        return attention_output(layer, gated)

    def _normalise(self, spec: LayerSpec, size: int, weights: Tensor, added: Tensor | None = None) -> Tensor:
        """The residual's norm in 16 bits, once anything `added` has joined it."""
        normed = self._model.embedding.new_empty(size, hidden := self.residual.shape[1])
        self._run(NORMALISE, normed, added, self.residual, weights, rows=size, columns=hidden, eps=spec.rms_eps)
        return normed

    def _run(self, operation: int, *tensors: Tensor | None, **sizes: Any) -> None:
        """`tensors` are in the order of `Pointwise`'s fields."""
        wide = any(weights is not None and weights.dtype == torch.float32 for weights in tensors[3:])
        self._kernel(Pointwise(*map(address, tensors), operation=operation, fp32_weights=wide, **sizes))


def _has_usual_heads(mixer: Attention) -> bool:
    return not (mixer.v_from_k or mixer.v_norm or mixer.centred_pairs or mixer.rope.query_growth)
