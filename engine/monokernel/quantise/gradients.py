"""Lets autograd follow the reference's forward pass, which is written for inference."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..model.spec import ModelSpec
from ..weights.base import Layer, matrices_at
from .calibration import run_layer


def gradient_dtype(device: torch.device) -> torch.dtype:
    """Gradients would underflow in FP16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def layer_gradients(
    spec: ModelSpec, index: int, layer: Layer, residual: Tensor, rope: Tensor | None, gradient: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Runs a layer on one text. From its output's gradient, it gives those of `residual` and of each matrix."""
    matrices = {name: getattr(layer, name).detach().requires_grad_() for name in matrices_at(spec, index)}
    residual = residual.detach().requires_grad_()
    # The forward pass overwrites some of the tensors that the backward one needs, so copies are saved. A copy may have
    # other strides, which SDPA's fused backends would not take.
    copies = torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each)
    with torch.enable_grad(), copies, sdpa_kernel(SDPBackend.MATH):
        output = run_layer(spec, index, replace(layer, **matrices), residual, rope)[0]
    gradient, *own = torch.autograd.grad(output, [residual, *matrices.values()], gradient)
    return gradient, dict(zip(matrices, own, strict=True))
