"""FP8 (E4M3)."""

import torch
from torch import Tensor

from .matrix import Quantised, group_count, grouped, slabs, stack

LARGEST = 448.0
_STRETCHES = tuple(1 + step / 64 for step in range(8))  # They slide the grid of values by up to its widest step.


def quantise(matrix: Tensor) -> Quantised:
    """One scale for each output channel, in the matrix's dtype."""
    return stack([_by_channel(matrix[rows]) for rows in slabs(matrix)])


def quantise_finely(matrix: Tensor, importance: Tensor) -> Quantised:
    """One scale for each group, chosen for the least squared error, which counts `importance[column]` times.

    FP8's error is relative, so a scale can't make it smaller everywhere. But it can put the grid right on the few
    weights that matter most.
    """
    weights = grouped(importance.float())
    return stack([_by_group(matrix[rows], weights) for rows in slabs(matrix)])


def _by_channel(matrix: Tensor) -> Quantised:
    values = matrix.float()
    scales = (_largest(values, matrix.dtype) / LARGEST).to(matrix.dtype)
    return Quantised("fp8", _round(values, scales).view(torch.uint8), scales.repeat(1, group_count(matrix.shape[1])))


def _by_group(matrix: Tensor, importance: Tensor) -> Quantised:
    values = grouped(matrix.float())
    largest = _largest(values, matrix.dtype)
    tried = [(largest * stretch / LARGEST).to(matrix.dtype) for stretch in _STRETCHES]
    errors = [
        _round(values, scale).float().mul_(scale).sub_(values).square_().mul_(importance).sum(-1) for scale in tried
    ]
    scales = torch.cat(tried, -1).gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))
    codes = _round(values, scales).view(torch.uint8).flatten(1)[:, : matrix.shape[1]]
    return Quantised("fp8", codes.contiguous(), scales[..., 0])


def _largest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """At least so large that its scale is a normal number of `dtype`."""
    return values.abs().amax(-1, keepdim=True).clamp_(min=LARGEST * torch.finfo(dtype).tiny)


def _round(values: Tensor, scales: Tensor) -> Tensor:
    # A scale that was rounded down puts the largest value out of range, where E4M3 has only NaN.
    return (values / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
