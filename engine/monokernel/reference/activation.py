"""What an MLP does between its two matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.spec import CLAMPED_GATE_SLOPE, Mlp


def activate(ffn: Mlp, gate_up: Tensor) -> Tensor:
    """[..., (gates, then ups)] as [..., activations], in the same dtype."""
    if (limit := ffn.gate_limit) is None:
        gate, up = gate_up.chunk(2, -1)
        return (F.silu(gate) if ffn.activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    gate, up = gate_up.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (gate * torch.sigmoid(CLAMPED_GATE_SLOPE * gate) * (up.clamp(-limit, limit) + 1)).to(gate_up.dtype)
