"""The tensors that each published scheme stores for a projection, and how they become a matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.formats import ENCODINGS, MX_GROUP
from ...model.quant_config import Scheme
from . import mxfp4
from .grouped import Grouped
from .matrix import Quantised, e2m1

_FLOATS, _E4M3, _WORDS, _BYTES = ("BF16", "F16", "F32"), ("F8_E4M3",), ("I32",), ("U8",)
_NVFP4 = {"nvfp4": ("weight", "weight_scale_2"), "nvfp4_packed": ("weight_packed", "weight_global_scale")}
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of a word's eight values sits.


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]  # As safetensors names them.


def parts(scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
    """By the last word of their names. The codes come first."""
    bands, groups = -(-rows // (scheme.rows or rows)), -(-columns // (scheme.columns or columns))
    row_words, column_words = -(-rows // 8), -(-columns // 8)
    if scheme.layout == "fp8":
        return {"weight": Part((rows, columns), _E4M3), "weight_scale": Part((bands, groups), _FLOATS)}
    if scheme.layout == "mxfp4":
        return {"blocks": Part((rows, groups, MX_GROUP // 2), _BYTES), "scales": Part((rows, groups), _BYTES)}
    if scheme.layout in _NVFP4:
        codes, whole = _NVFP4[scheme.layout]
        scales = Part((rows, groups), _E4M3)
        return {codes: Part((rows, -(-columns // 2)), _BYTES), "weight_scale": scales, whole: Part((1,), _FLOATS)}
    if scheme.layout in ("packed", "packed_symmetric"):
        found = {"weight_packed": Part((rows, column_words), _WORDS), "weight_scale": Part((rows, groups), _FLOATS)}
        return found | ({"weight_zero_point": Part((row_words, groups), _WORDS)} if scheme.layout == "packed" else {})
    return {
        "qweight": Part((columns, row_words) if scheme.layout == "awq" else (column_words, rows), _WORDS),
        "qzeros": Part((groups, row_words), _WORDS),
        "scales": Part((groups, rows), _FLOATS),
    }


def unpack(scheme: Scheme, read: Callable[[str], Tensor], rows: int, columns: int, dtype: torch.dtype) -> Quantised:
    """`read` gives one of `parts`. Codes and zero points carry over exactly, and so do NVFP4's scales.

    Other scales are rounded to `dtype`.
    """
    format = scheme.format_for(columns)
    assert format
    if format == "mxfp4":
        return mxfp4.unpack(read("blocks"), read("scales"))
    if scheme.layout in _NVFP4:
        codes, multiples, whole = _nvfp4(scheme, read)
        scales = whole.repeat(rows, columns // ENCODINGS[format].block)
        return Quantised(format, codes, scales, multiples=multiples.view(torch.uint8))
    codes, scales, zeros = _by_row(scheme, read, rows, columns)
    group = torch.arange(0, columns, ENCODINGS[format].group, device=codes.device) // (scheme.columns or columns)
    return Quantised(
        format,
        codes.view(torch.uint8).contiguous(),
        scales.to(dtype)[:, group],
        None if zeros is None else zeros[:, group],
    )


def unpack_grouped(scheme: Scheme, read: Callable[[str], Tensor], rows: int, columns: int) -> Grouped:
    """As `unpack`, for a matrix that is widened. Nothing is rounded."""
    codes, scales, zeros = _by_row(scheme, read, rows, columns)
    offsets = None if zeros is None else -scales.float() * zeros
    return Grouped(codes, min(scheme.columns or columns, columns), scales.float(), offsets)


def _by_row(
    scheme: Scheme, read: Callable[[str], Tensor], rows: int, columns: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, and each row's scales and zero points."""
    zeros: Tensor | None = None
    match scheme.layout:
        case "fp8":
            codes, scales = read("weight"), read("weight_scale")
        case "nvfp4" | "nvfp4_packed":
            codes, multiples, whole = _nvfp4(scheme, read)
            codes, scales = e2m1(codes), multiples.float() * whole
        case "packed" | "packed_symmetric":  # Signed values and zero points, both stored with 8 added.
            codes, scales = _nibbles(read("weight_packed")), read("weight_scale")
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
            if scheme.layout == "packed":
                zeros = _nibbles(read("weight_zero_point").T).T
        case "awq":
            codes, zeros = (_nibbles(read(name), _AWQ_NIBBLES).T for name in ("qweight", "qzeros"))
            scales = read("scales").T
        case "gptq" | "gptq_v2":
            codes, scales, zeros = _nibbles(read("qweight").T), read("scales").T, _nibbles(read("qzeros")).T
            if scheme.layout == "gptq":  # The first version stores each zero point less one, modulo 16.
                zeros = (zeros + 1) & 15

    band = torch.arange(rows, device=codes.device) // (scheme.rows or rows)
    return codes[:rows, :columns], scales[band], None if zeros is None else zeros[band]


def _nvfp4(scheme: Scheme, read: Callable[[str], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, their groups' scales, and the FP32 that multiplies them all. compressed-tensors stores its inverse."""
    packed, whole = map(read, _NVFP4[scheme.layout])
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    return codes, read("weight_scale"), whole.float() if scheme.layout == "nvfp4" else 1 / whole.float()


def _nibbles(words: Tensor, order: tuple[int, ...] | None = None) -> Tensor:
    """int32 [a, b] as uint8 [a, 8 * b], from each word's lowest bits up, or in `order`."""
    pairs = words.flatten().view(torch.uint8)
    values = torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1, 8)
    return (values if order is None else values[:, :, order]).flatten(1)
