"""FP8 (E4M3), with one scale for each output channel."""

import torch
from torch import Tensor

from .matrix import Quantised, group_count, slabs, stack

_LARGEST = 448.0


def quantise(matrix: Tensor) -> Quantised:
    """The scales take the matrix's dtype."""
    return stack([_round(matrix[rows]) for rows in slabs(matrix)])


def _round(matrix: Tensor) -> Quantised:
    values = matrix.float()
    scales = (values.abs().amax(1, keepdim=True) / _LARGEST).clamp(min=torch.finfo(matrix.dtype).tiny).to(matrix.dtype)
    # A scale that was rounded down puts the largest value out of range, where E4M3 has only NaN.
    codes = (values / scales).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantised("fp8", codes, scales.repeat(1, group_count(matrix.shape[1])))
