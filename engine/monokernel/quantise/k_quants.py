"""Rounds a matrix to ggml's Q4_K or Q5_K, whose groups' scales and minima are 6-bit multiples of their block's."""

from itertools import product

import torch
from torch import Tensor

from ..model.formats import ENCODINGS, Format
from ..weights.formats.matrix import Quantised, slabs, stack

_MOST = 63  # Of the multiples.
_CLIPS = (0.0, -0.3, 0.2, 0.4, 0.6, 0.8, 1.0, 1.3)  # Steps that may be cut off each end of a group's range.
_LEAST_HALF = 2.0**-24


def quantise(format: Format, matrix: Tensor, importance: Tensor) -> Quantised:
    """Clips each group as far as lowers its squared error, which counts `importance[column]` times.

    Its columns are whole blocks.
    """
    return stack([_search(format, matrix[rows], importance.float()) for rows in slabs(matrix)])


def _search(format: Format, matrix: Tensor, importance: Tensor) -> Quantised:
    encoding = ENCODINGS[format]
    shape, top = (-1, encoding.block // encoding.group, encoding.group), 2**encoding.bits - 1
    values, importance = torch.unflatten(matrix.float(), 1, shape), importance.view(shape)
    # As in ggml, a minimum is subtracted, so the lowest level is never above 0.
    depth, high = -values.amin(-1, keepdim=True).clamp_(max=0), values.amax(-1, keepdim=True)
    step = (high + depth) / top
    scale_unit, minimum_unit = _unit(step), _unit(depth)

    least, scale, minimum = torch.full_like(step, torch.inf), torch.ones_like(step), torch.zeros_like(step)
    for below, above in product(_CLIPS, repeat=2):
        own_minimum = ((depth - below * step) / minimum_unit).round_().clamp_(0, _MOST)
        shift = own_minimum * minimum_unit
        own_scale = ((high - above * step + shift) / (top * scale_unit)).round_().clamp_(1, _MOST)
        exact = (values + shift).div_(own_scale * scale_unit)
        missed = exact.round().clamp_(0, top).sub_(exact)
        error = missed.square_().mul_(importance).sum(-1, keepdim=True) * own_scale.square()
        scale, minimum = own_scale.where(error < least, scale), own_minimum.where(error < least, minimum)
        least = least.minimum(error)

    codes = ((values + minimum * minimum_unit) / (scale * scale_unit)).round_().clamp_(0, top)
    units, multiples = torch.cat([scale_unit, -minimum_unit], -1), torch.cat([scale, minimum], -1)
    return Quantised(format, codes.flatten(1).byte(), units.flatten(1).half(), multiples=multiples.flatten(1).byte())


def _unit(sizes: Tensor) -> Tensor:
    """For each block, an FP16 above 0 whose multiples reach its groups' `sizes`, also where FP16 has few digits."""
    return (sizes.amax(-2, keepdim=True) / _MOST + _LEAST_HALF).half().float()
