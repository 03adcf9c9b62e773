"""4-bit integers, with a scale and a zero point for each group."""

import torch
from torch import Tensor

from .matrix import Quantised, grouped, slabs, stack


def quantise(matrix: Tensor) -> Quantised:
    """The scales take the matrix's dtype."""
    return stack([_round(matrix[rows]) for rows in slabs(matrix)])


def _round(matrix: Tensor) -> Quantised:
    values = grouped(matrix.float())
    low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=torch.finfo(matrix.dtype).tiny).to(matrix.dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (values / scales).round().add(zeros).clamp(0, 15).flatten(1)[:, : matrix.shape[1]]
    return Quantised("int4", codes.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8))
