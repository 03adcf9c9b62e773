"""Rounds a matrix to ggml's Q5_0: 5-bit integers from -16 to 15, with an FP16 scale of either sign for each 32."""

import torch
from torch import Tensor

from ..model.formats import ENCODINGS
from ..weights.formats.matrix import Quantised, grouped, slabs, stack

ZERO = 16  # The code that stands for 0.
_GROUP = ENCODINGS["q5_0"].group
_PEAKS = (15.5, 16.0, 16.5, 17.0, 17.5, 18.0)  # Steps below 0 at which a group's largest weight may lie.


def quantise(matrix: Tensor, importance: Tensor) -> Quantised:
    """Clips each group as far as lowers its squared error, which counts `importance[column]` times."""
    weights = grouped(importance.float(), _GROUP)
    return stack([_search(matrix[rows], weights) for rows in slabs(matrix)])


def _search(matrix: Tensor, importance: Tensor) -> Quantised:
    values = grouped(matrix.float(), _GROUP)
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    largest, signs = torch.maximum(high, -low), torch.where(high > -low, -1.0, 1.0)
    least = torch.finfo(torch.float16).tiny
    tried = [signs * (largest / peak).clamp_(min=least).half().float() for peak in _PEAKS]
    errors = [_round(values, scale).mul_(scale).sub_(values).square_().mul_(importance).sum(-1) for scale in tried]
    scales = torch.cat(tried, -1).gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))
    codes = _round(values, scales).add_(ZERO).flatten(1)[:, : matrix.shape[1]]
    return Quantised("q5_0", codes.to(torch.uint8), scales[..., 0].half())


def _round(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales).round_().clamp_(-ZERO, ZERO - 1)
