"""The block types of GGUF files. Each function takes uint8 [blocks, bytes], and gives a row for each block."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .grouped import Grouped
from .matrix import Quantised
from .mxfp4 import from_exponents


def _q8_0(blocks: Tensor) -> Grouped:
    return Grouped(blocks[:, 2:].view(torch.int8), 32, _half(blocks, 0))


def _block_of_32(bits: int, has_offset: bool, blocks: Tensor) -> Grouped:
    """A scale, perhaps an offset, perhaps the codes' fifth bits, and then their low four."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    if has_offset:
        return Grouped(codes, 32, _half(blocks, 0), _half(blocks, 2))
    return Grouped(codes - (1 << bits - 1), 32, _half(blocks, 0))


def _q4_or_q5_k(bits: int, blocks: Tensor) -> Grouped:
    """Eight groups, whose scales and offsets are 6-bit multiples of the block's.

    The first four groups' fill the low bits of eight bytes. The others' are in those bytes' top bits and four more.
    """
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    first = blocks[:, 4:12].view(torch.int8)
    last = _fields(blocks[:, 12:16], 4, 4) | first >> 2 & 48
    multiples = torch.cat([torch.unflatten(part, 1, (2, 4)) for part in (first & 63, last)], -1)
    return Grouped(codes, 32, _half(blocks, 0) * multiples[:, 0], -_half(blocks, 2) * multiples[:, 1])


def _q6_k(blocks: Tensor) -> Grouped:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Grouped(codes - 32, 16, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


TYPES: dict[str, Callable[[Tensor], Grouped]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_block_of_32, 4, False),
    "Q4_1": partial(_block_of_32, 4, True),
    "Q5_0": partial(_block_of_32, 5, False),
    "Q5_1": partial(_block_of_32, 5, True),
    "Q4_K": partial(_q4_or_q5_k, 4),
    "Q5_K": partial(_q4_or_q5_k, 5),
    "Q6_K": _q6_k,
}


def unpack_mxfp4(blocks: Tensor, rows: int) -> Quantised:
    return from_exponents(_fields(blocks[:, 1:], 4, 16).view(torch.uint8).view(rows, -1), blocks[:, 0].view(rows, -1))


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """As int8. Each `run` bytes give their lowest `bits` first, then their next, and so on."""
    runs = torch.unflatten(packed, 1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1).view(torch.int8)
