"""The block types of GGUF files that the kernel holds. Each function takes uint8 [blocks, bytes]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .matrix import Format, Quantised, bit_fields
from .mxfp4 import from_exponents


def unpack(format: Format, blocks: Tensor) -> Quantised:
    """From uint8 [rows, blocks, bytes]."""
    by_block = _READERS[format](format, blocks.flatten(0, 1))
    return by_block.with_parts([part.reshape(len(blocks), -1) for part in by_block.parts])


def _q8_0(format: Format, blocks: Tensor) -> Quantised:
    return Quantised(format, blocks[:, 2:] ^ 128, _halves(blocks[:, :2]))


def _block_of_32(bits: int, halves: int, format: Format, blocks: Tensor) -> Quantised:
    """A scale, perhaps an offset, perhaps the codes' fifth bits, and then their low four."""
    codes = bit_fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= bit_fields(blocks[:, -20:-16], 1, 1) << 4
    return Quantised(format, codes, _halves(blocks[:, : 2 * halves]))


def _q4_or_q5_k(bits: int, format: Format, blocks: Tensor) -> Quantised:
    """Eight groups, whose scales and minima are 6-bit multiples of the block's. A minimum is subtracted.

    The first four groups' fill the low bits of eight bytes. The others' are in those bytes' top bits and four more.
    """
    codes = bit_fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= bit_fields(blocks[:, 16:48], 1, 32) << 4
    first, scales = blocks[:, 4:12], _halves(blocks[:, :4])
    last = bit_fields(blocks[:, 12:16], 4, 4) | first >> 2 & 48
    multiples = torch.cat([torch.unflatten(part, 1, (2, 4)) for part in (first & 63, last)], -1)
    scales[:, 1].neg_()
    return Quantised(format, codes, scales, multiples=multiples.mT.flatten(1))


def _q6_k(format: Format, blocks: Tensor) -> Quantised:
    codes = bit_fields(blocks[:, :128], 4, 64) | bit_fields(blocks[:, 128:192], 2, 32) << 4
    return Quantised(format, codes, _halves(blocks[:, 208:]), multiples=blocks[:, 192:208].view(torch.int8).clone())


def _mxfp4(format: Format, blocks: Tensor) -> Quantised:
    return from_exponents(bit_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


_READERS: dict[Format, Callable[[Format, Tensor], Quantised]] = {
    "q8_0": _q8_0,
    "q4_0": partial(_block_of_32, 4, 1),
    "q4_1": partial(_block_of_32, 4, 2),
    "q5_0": partial(_block_of_32, 5, 1),
    "q5_1": partial(_block_of_32, 5, 2),
    "q4_k": partial(_q4_or_q5_k, 4),
    "q5_k": partial(_q4_or_q5_k, 5),
    "q6_k": _q6_k,
    "mxfp4": _mxfp4,
}
TYPES = {format.upper(): format for format in _READERS}  # By ggml's names.


def _halves(pairs: Tensor) -> Tensor:
    return pairs.view(torch.float16).clone()
