"""What passes between a model's lanes. Residuals and outputs are [token, lane, hidden]."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from ..model.lanes import Lanes
from ..model.spec import Attention, ModelSpec
from ..weights.base import Layer
from .norm import rms_norm


class Crossing:
    """One stage's outputs on their way to the other lanes, in one pass. Attention has one, and the MLP another."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._under_way: deque[Tensor] = deque()

    def updates(self, outputs: Tensor) -> Tensor:
        """What each lane adds to its residual, in FP32, for the lanes' outputs in the next layer."""
        lanes, outputs = self._lanes, outputs.float()
        self._under_way.append(outputs)
        if len(self._under_way) > lanes.delay:
            arrived = self._under_way.popleft()
            return outputs + (arrived.sum(1, keepdim=True) - arrived)
        return outputs.sum(1, keepdim=True).expand_as(outputs) if lanes.early_sum else outputs * lanes.early_scale


def head_inputs(spec: ModelSpec, final_norm: Tensor, residuals: Tensor) -> Tensor:
    """[token, run, hidden]: what each equal run of the LM head's rows multiplies. Only a "split" head has several."""
    assert spec.lanes is not None
    if spec.lanes.head == "sum":
        return rms_norm(residuals.sum(1, keepdim=True), final_norm, spec.rms_eps)
    normed = rms_norm(residuals, final_norm, spec.rms_eps)
    return normed.mean(1, keepdim=True) if spec.lanes.head == "mean" else normed


def lane_layers(whole: Attention, layer: Layer, count: int) -> list[Layer]:
    """Each lane's matrices, out of the joined ones."""

    def rows(*blocks: Tensor) -> list[Tensor]:
        return [torch.cat(own) for own in zip(*(block.chunk(count) for block in blocks), strict=True)]

    parts = zip(
        rows(*torch.split(layer.qkv, [whole.q_dim, whole.kv_dim, whole.kv_dim])),
        layer.out.chunk(count, 1),
        rows(*layer.gate_up.chunk(2)),
        layer.down.chunk(count, 1),
        strict=True,
    )
    return [replace(layer, qkv=qkv, out=o.contiguous(), gate_up=up, down=d.contiguous()) for qkv, o, up, d in parts]


def join_projections(whole: Attention, projected: Tensor) -> Tensor:
    """From what each lane's "qkv" makes, what the joined one would."""
    sizes = [size // projected.shape[1] for size in (whole.q_dim, whole.kv_dim, whole.kv_dim)]
    return torch.cat([part.flatten(1) for part in torch.split(projected, sizes, 2)], 1)
