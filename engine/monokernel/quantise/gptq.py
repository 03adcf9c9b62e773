"""Rounds a matrix with error feedback, as in GPTQ: the columns still to come make up for each one's error.

This is its LDLQ form, which gives the same codes from one Cholesky factorisation, and inverts nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.formats import ENCODINGS, Format
from ..weights.formats import fp8, int4
from ..weights.formats.matrix import Quantised
from . import q5_0

Step = Callable[..., Tensor]
Capture = Callable[[Step], Step]  # Makes a CUDA graph of a step, which then gets tensors of the same shapes each time.

_BLOCK = 128  # Columns whose errors reach the rest in one product.
_GRIDS = {"int4": int4.quantise, "q5_0": q5_0.quantise, "fp8": fp8.quantise_finely}


class Gptq:
    def __init__(self, capture: Capture | None = None) -> None:
        """Each column takes five tiny operations, so without `capture` a GPU mostly waits for their launches."""
        self._capture = capture
        self._steps: dict[tuple[int, Step], Step] = {}  # By a matrix's rows, and its rounding.

    def quantise(self, matrix: Tensor, hessian: Tensor, format: Format) -> Quantised:
        """`hessian` is the mean of x xᵀ over its inputs x, damped so that it is positive definite.

        The strongest inputs' columns go first. Scales are fixed beforehand, so the groups stay in order.
        """
        (rows, count), encoding = matrix.shape, ENCODINGS[format]
        weakest_first, padding = hessian.diagonal().argsort(), -count % _BLOCK
        factor = torch.linalg.cholesky(hessian[weakest_first[:, None], weakest_first])
        # An error counts only as far as the later columns can't make up for it.
        grid = _GRIDS[format](matrix, factor.diagonal().square()[weakest_first.argsort()])
        # Row i tells how much of column i's error each later column takes on.
        feedback = F.pad(factor.div_(factor.diagonal().clone()).flip(0, 1), (0, padding, 0, padding))
        del factor

        order = F.pad(weakest_first.flip(0), (0, padding))  # The padding comes last, so it changes nothing.
        scales = grid.scales.T.float().contiguous()
        lowest, highest = _ranges(grid)
        columns = matrix.T.contiguous()[order]
        targets, codes = columns.to(torch.float32, copy=True), torch.empty_like(columns, dtype=torch.uint8)
        round_: Step = _round_to_fp8 if format == "fp8" else Tensor.round_
        if (rows, round_) not in self._steps:
            step = partial(_round_block, round_)
            self._steps[rows, round_] = self._capture(step) if self._capture else step
        for start in range(0, count, _BLOCK):
            block, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
            groups, exact = order[block] // encoding.group, columns[block].float()
            scale, low, high = scales[groups], lowest[groups], highest[groups]
            levels = self._steps[rows, round_](targets[block], exact, scale, low, high, feedback[block, block])
            codes[block] = levels.to(torch.float8_e4m3fn).view(torch.uint8) if format == "fp8" else levels - low
            targets[later].addmm_(feedback[block, later].T, exact - levels * scale)
        return replace(grid, codes=codes[order[:count].argsort()].T.contiguous())


def _ranges(grid: Quantised) -> tuple[Tensor, Tensor]:
    """The lowest and the highest multiple of each scale that a code can stand for, as [group, row]."""
    if grid.format == "fp8":
        highest = torch.full(grid.scales.T.shape, fp8.LARGEST, device=grid.scales.device)
        return -highest, highest
    zeros = torch.full_like(grid.scales, q5_0.ZERO) if grid.zeros is None else grid.zeros
    lowest = -zeros.T.float().contiguous()
    return lowest, lowest + (2 ** ENCODINGS[grid.format].bits - 1)


def _round_to_fp8(values: Tensor) -> Tensor:
    return values.copy_(values.to(torch.float8_e4m3fn))


def _round_block(
    round_: Step, targets: Tensor, exact: Tensor, scales: Tensor, lowest: Tensor, highest: Tensor, feedback: Tensor
) -> Tensor:
    """The multiples of `scales` that stand for the weights `exact`. All but `feedback` are [column, row]."""
    levels, shares = targets.clone(), feedback[:, :, None]
    for index, (level, scale) in enumerate(zip(levels, scales, strict=True)):
        round_(level.div_(scale).clamp_(lowest[index], highest[index]))
        levels[index + 1 :].addcmul_(shares[index, index + 1 :], torch.addcmul(exact[index], level, scale, value=-1))
    return levels
