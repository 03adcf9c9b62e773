"""Estimates the KL divergence that 4 bits would add in each matrix, in one pass forward and one back.

With labels drawn from the model's own predictions, a weight's squared gradient estimates its Fisher information. The KL
divergence is about half the sum of those, each times the variance of its weight's rounding error.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..options import Progress
from ..reference.model import embed, rms_norm, soft_cap
from ..reference.rope import RopeTables
from ..weights.base import Weights, matrices_at
from ..weights.formats import int4
from ..weights.formats.matrix import grouped
from .calibration import run_layer

Divergences = dict[tuple[int, str], float]  # In nats a token, by layer and matrix.


@torch.no_grad()
def estimate_divergences(weights: Weights, texts: Sequence[Tensor], progress: Progress) -> Divergences:
    """In FP32, on the device of `texts`, which are token ids. Every layer's inputs wait on the host."""
    spec, device, lengths = weights.spec, texts[0].device, list(map(len, texts))
    count, tables = len(spec.layers), RopeTables(spec, max(lengths), device)
    ropes = [tables.rows(slice(length), length) for length in lengths]
    residuals, inputs = embed(spec, weights.embedding(device, torch.bfloat16), torch.cat(list(texts))), []
    for index in range(count):
        layer = weights.layer(index, device, torch.float32)
        inputs.append(residuals.cpu())
        pairs = zip(torch.split(residuals, lengths), ropes, strict=True)
        residuals = torch.cat([run_layer(spec, index, layer, residual, rope[index])[0] for residual, rope in pairs])
        progress("Ranking matrices", index + 1, 2 * count)

    gradients = _last_gradients(weights, torch.split(residuals, lengths))
    found: dict[tuple[int, str], Tensor] = {}
    for index in reversed(range(count)):
        layer = weights.layer(index, device, torch.float32)
        matrices = {name: getattr(layer, name).detach().requires_grad_() for name in matrices_at(spec, index)}
        layer, fisher = replace(layer, **matrices), dict.fromkeys(matrices, torch.zeros((), device=device))
        for place, residual in enumerate(torch.split(inputs.pop().to(device), lengths)):
            residual = residual.clone().requires_grad_()
            with torch.enable_grad(), _saving_copies(), sdpa_kernel(SDPBackend.MATH):
                output = run_layer(spec, index, layer, residual, ropes[place][index])[0]
            gradients[place], *own = torch.autograd.grad(output, [residual, *matrices.values()], gradients[place])
            for name, gradient in zip(matrices, own, strict=True):
                fisher[name] = fisher[name] + grouped(gradient.square()).sum(-1)
        found |= {(index, name): (fisher[name] * _variances(matrices[name])).sum() for name in matrices}
        progress("Ranking matrices", 2 * count - index, 2 * count)
    return dict(zip(found, (torch.stack(list(found.values())) / (2 * sum(lengths))).tolist(), strict=True))


def _last_gradients(weights: Weights, residuals: Sequence[Tensor]) -> list[Tensor]:
    """Nobody reads what follows from a text's first token alone, so that is left out."""
    spec, device = weights.spec, residuals[0].device
    gradients: list[Tensor] = []
    norm = weights.final_norm(device, torch.float32)
    head = weights.head(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    for residual in residuals:
        residual = residual.clone().requires_grad_()
        with torch.enable_grad():
            logits = soft_cap(spec, F.linear(rms_norm(residual[1:], norm, spec.rms_eps).to(head.dtype), head).float())
            labels = (logits.detach() - torch.empty_like(logits).exponential_().clamp_min_(1e-20).log_()).argmax(1)
            gradients += torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), residual)
    return gradients


def _saving_copies() -> torch.autograd.graph.saved_tensors_hooks:
    """The forward pass overwrites some of the tensors that the backward one needs.

    A copy may have other strides, which fused attention would not take.
    """
    return torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each)


def _variances(matrix: Tensor) -> Tensor:
    """For each group: the error is uniform over one step."""
    groups = grouped(matrix)
    return ((groups.amax(-1) - groups.amin(-1)) / int4.TOP).square() / 12
