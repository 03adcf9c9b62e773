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
from . import k_quants, q5_0

Step = Callable[..., Tensor]
Capture = Callable[[Step], Step]  # Makes a CUDA graph of a step, which then gets tensors of the same shapes each time.

_BLOCK = 128  # Columns whose errors reach the rest in one product.
_GRIDS: dict[Format, Callable[[Tensor, Tensor], Quantised]] = {
    "int4": int4.quantise,
    "q5_0": q5_0.quantise,
    "q4_k": partial(k_quants.quantise, "q4_k"),
    "q5_k": partial(k_quants.quantise, "q5_k"),
    "fp8": fp8.quantise_finely,
}


class Gptq:
    def __init__(self, capture: Capture | None = None) -> None:
        """Each column takes five tiny operations, so without `capture` a GPU mostly waits for their launches."""
        self._capture = capture
        self._steps: dict[tuple[int, Format], Step] = {}  # By a matrix's rows and format.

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
        scales, offsets = _scales_and_offsets(grid)
        columns = matrix.T.contiguous()[order]
        targets, codes = columns.to(torch.float32, copy=True), torch.empty_like(columns, dtype=torch.uint8)
        if (rows, format) not in self._steps:
            step = partial(_round_block, format)
            self._steps[rows, format] = self._capture(step) if self._capture else step
        for start in range(0, count, _BLOCK):
            block, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
            groups = order[block] // encoding.group
            scale, offset = scales[groups], offsets[groups]
            exact = columns[block] - offset
            levels = self._steps[rows, format](targets[block] - offset, exact, scale, feedback[block, block])
            codes[block] = (
                levels.to(torch.float8_e4m3fn).view(torch.uint8) if format == "fp8" else levels - _range(format)[0]
            )
            targets[later].addmm_(feedback[block, later].T, exact - levels * scale)
        return replace(grid, codes=codes[order[:count].argsort()].T.contiguous())


def _scales_and_offsets(grid: Quantised) -> tuple[Tensor, Tensor]:
    """Both are FP32 [group, row]."""
    groups = grid.by_group()
    offsets = torch.zeros_like(groups.scales) if groups.offsets is None else groups.offsets
    return groups.scales.T.contiguous(), offsets.T.contiguous()


def _range(format: Format) -> tuple[float, float]:
    """The lowest and the highest multiple of a scale that a code can stand for, before its group's offset."""
    if format == "fp8":
        return -fp8.LARGEST, fp8.LARGEST
    lowest = -q5_0.ZERO if format == "q5_0" else 0
    return lowest, lowest + 2 ** ENCODINGS[format].bits - 1


def _round_to_fp8(values: Tensor) -> Tensor:
    return values.copy_(values.to(torch.float8_e4m3fn))


def _round_block(format: Format, targets: Tensor, exact: Tensor, scales: Tensor, feedback: Tensor) -> Tensor:
    """The multiples of `scales` that stand for the weights `exact`. All but `feedback` are [column, row]."""
    (lowest, highest), round_ = _range(format), _round_to_fp8 if format == "fp8" else Tensor.round_
    levels, shares = targets.clone(), feedback[:, :, None]
    for index, (level, scale) in enumerate(zip(levels, scales, strict=True)):
        round_(level.div_(scale).clamp_(lowest, highest))
        levels[index + 1 :].addcmul_(shares[index, index + 1 :], torch.addcmul(exact[index], level, scale, value=-1))
    return levels
