"""4-bit integers, with a scale and a zero point for each group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .matrix import Quantised, grouped, slabs, stack

TOP = 15
_SPANS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)  # Shares of a group's range that its 16 levels may cover.


def quantise(matrix: Tensor, importance: Tensor) -> Quantised:
    """Clips each group as far as lowers its squared error, which counts `importance[column]` times.

    The scales take the matrix's dtype.
    """
    weights = grouped(importance.float())
    return stack([_search(matrix[rows], weights, _SPANS) for rows in slabs(matrix)])


def round_to_nearest(matrix: Tensor) -> Quantised:
    """Plain rounding over each group's whole range: what `quantise` is measured against."""
    return stack([_search(matrix[rows], matrix.new_ones(()), _SPANS[:1]) for rows in slabs(matrix)])


def _search(matrix: Tensor, importance: Tensor, spans: Sequence[float]) -> Quantised:
    values = grouped(matrix.float())
    low, high = values.amin(-1, keepdim=True).clamp_(max=0), values.amax(-1, keepdim=True).clamp_(min=0)
    # [span, row, group, 1]. Each scale is judged as it will be stored.
    scales = torch.stack([(high - low) * (span / TOP) for span in spans])
    scales = scales.clamp_(min=torch.finfo(matrix.dtype).tiny).to(matrix.dtype).float()
    zeros = (TOP / 2 - (high + low) / (2 * scales)).round_().clamp_(0, TOP)

    errors = []
    for scale, zero in zip(scales, zeros, strict=True):
        exact = torch.addcdiv(zero, values, scale)
        missed = exact.round().clamp_(0, TOP).sub_(exact)
        errors.append(missed.mul_(missed).mul_(importance).sum(-1, keepdim=True) * scale.square())
    best = torch.stack(errors, -1).argmin(-1)[None]
    scale, zero = scales.gather(0, best)[0], zeros.gather(0, best)[0]

    codes = torch.addcdiv(zero, values, scale).round_().clamp_(0, TOP).flatten(1)[:, : matrix.shape[1]]
    return Quantised("int4", codes.to(torch.uint8), scale[..., 0].to(matrix.dtype), zero[..., 0].to(torch.uint8))
