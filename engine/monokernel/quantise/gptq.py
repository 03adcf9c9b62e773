"""Rounds a matrix to 4 bits with error feedback, as in GPTQ: the columns still to come make up for each one's error."""

from dataclasses import replace

import torch
from torch import Tensor

from ..weights.formats import int4
from ..weights.formats.matrix import GROUP, Quantised

_BLOCK = 128  # Columns whose errors reach the rest in one product.


def quantise(matrix: Tensor, moments: Tensor) -> Quantised:
    """`moments` is the mean of x xᵀ over its inputs x, damped so that it can be inverted.

    The strongest inputs' columns go first. Scales are fixed beforehand, so the groups stay in order.
    """
    grid = int4.quantise(matrix, moments.diagonal())
    assert grid.zeros is not None
    order = moments.diagonal().argsort(descending=True)
    # Row i tells what an error in column i is best answered by in the later ones.
    answers = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments[order][:, order])), upper=True)
    answers /= answers.diagonal()[:, None].clone()

    columns = matrix.T[order].float()
    scales, zeros = (part.T.float().contiguous() for part in (grid.scales, grid.zeros))
    lowest, highest = -zeros, int4.TOP - zeros
    groups, codes = (order // GROUP).tolist(), torch.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        end = min(start + _BLOCK, len(columns))
        for index in range(start, end):
            column, group = columns[index], groups[index]
            torch.div(column, scales[group], out=codes[index]).round_().clamp_(lowest[group], highest[group])
            error = column.addcmul_(codes[index], scales[group], value=-1)
            columns[index + 1 : end].addr_(answers[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(answers[start:end, end:].T, columns[start:end], alpha=-1)
    return replace(grid, codes=(codes + zeros[groups]).to(torch.uint8)[order.argsort()].T.contiguous())
