"""The one form of every quantised matrix that the kernel holds, whoever quantised it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.formats import ENCODINGS, GROUP, SHORT, Format
from .grouped import Grouped

__all__ = [
    "GROUP",
    "SCALE_LIMIT",
    "Format",
    "Quantised",
    "e2m1",
    "group_count",
    "grouped",
    "keeps_runs",
    "slabs",
    "stack",
]

SCALE_LIMIT = 128  # The kernel folds a power of two into each scale, which must not overflow.
_ROUNDED = ("fp8", "int4", "mxfp4")
_SLAB_VALUES = {"cpu": 1 << 18, "cuda": 1 << 25}  # A CPU's cache; enough to hide a GPU's launches.


@dataclass(frozen=True)
class Quantised:
    """Each group of a row's columns shares a scale, as ENCODINGS says, and a row's last group may be short.

    | Format           | `codes`             | `scales`                           | `multiples`, for each group |
    |------------------|---------------------|------------------------------------|-----------------------------|
    | fp8              | E4M3, never NaN     | 16 bits, below SCALE_LIMIT         |                             |
    | int4, int4_g32   | Less their `zeros`  | The same                           |                             |
    | mxfp4            | E2M1                | BF16 powers of two                 |                             |
    | nvfp4            | E2M1                | FP32, for each block               | Positive E4M3               |
    | q4_0, q5_0, q8_0 | Less half the range | FP16                               |                             |
    | q4_1, q5_1       | As they are         | FP16, each followed by its offset  |                             |
    | q4_k, q5_k       | As they are         | The same, for each block           | One for each of those two   |
    | q6_k             | Less half the range | FP16, for each block               | int8                        |
    """

    format: Format
    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # Scales that a checkpoint shares more widely are repeated.
    zeros: Tensor | None = None  # uint8 [rows, groups], from 0 to 16.
    multiples: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def column_multiple(self) -> int:
        return ENCODINGS[self.format].column_multiple

    @property
    def parts(self) -> list[Tensor]:
        """The tensors that it has, in the order of its fields."""
        return [part for part in vars(self).values() if isinstance(part, Tensor)]

    def take_rows(self, rows: slice | Tensor) -> "Quantised":
        return self.with_parts([part[rows] for part in self.parts])

    def take_columns(self, columns: slice | Tensor) -> "Quantised":
        """In whole runs of `column_multiple`, of which the matrix's last may be short."""
        width, total = self.column_multiple, self.shape[1]
        taken = torch.arange(total, device=self.codes.device)[columns]
        runs = taken[::width] // width
        if not keeps_runs(taken, self.format) or (len(taken) % width and taken[-1] + 1 < total):
            raise ValueError(f"a matrix in {self.format} is cut only between runs of {width} columns")

        def of_runs(part: Tensor) -> Tensor:
            return torch.unflatten(part, 1, (-(-total // width), -1))[:, runs].flatten(1)

        return self.with_parts([self.codes[:, columns], *map(of_runs, self.parts[1:])])

    def with_parts(self, parts: Sequence[Tensor]) -> "Quantised":
        names = [name for name, part in vars(self).items() if isinstance(part, Tensor)]
        return replace(self, **dict(zip(names, parts, strict=True)))  # type: ignore[arg-type]

    def shortened(self) -> "Quantised":
        """The same values, in a format that can be cut between any two K-tiles."""
        if self.format not in SHORT:
            return self
        blocks = torch.unflatten(self.scales, 1, (self.shape[1] // self.column_multiple, -1))
        scales = blocks.repeat_interleave(self.column_multiple // GROUP, 1).flatten(1)
        return replace(self, format=SHORT[self.format], scales=scales)

    def dequantise(self, dtype: torch.dtype | None = None) -> Tensor:
        """Worked out in FP32, and rounded once, as in the kernel.

        fp8, int4 and mxfp4 are rounded to their scales' dtype whatever `dtype` is. The others' default is FP32.
        """
        rounded = self.format in _ROUNDED
        plain = torch.empty_like(self.codes, dtype=self.scales.dtype if rounded else dtype or torch.float32)
        for rows in slabs(plain):
            plain[rows] = self.take_rows(rows).by_group().widen()
        return plain.to(dtype)

    def by_group(self) -> Grouped:
        family, encoding = self.format.removesuffix("_short"), ENCODINGS[self.format]
        codes, scales = self.codes, self.scales.float()
        if family == "fp8":
            codes = codes.view(torch.float8_e4m3fn)
        elif family in ("mxfp4", "nvfp4"):
            codes = e2m1(codes)
        elif family in ("q4_0", "q5_0", "q8_0", "q6_k"):
            codes = (codes - (1 << encoding.bits - 1)).view(torch.int8)
        if self.multiples is not None:
            multiples = self.multiples.view(torch.float8_e4m3fn) if family == "nvfp4" else self.multiples
            blocks = (len(codes), self.shape[1] // encoding.block)
            factors = multiples.float().view(*blocks, encoding.block // encoding.group, -1)
            scales = (factors * scales.view(*blocks, 1, -1)).flatten(1)
        if family in ("q4_1", "q5_1", "q4_k", "q5_k"):
            return Grouped(codes, encoding.group, scales[:, ::2], scales[:, 1::2])
        return Grouped(codes, encoding.group, scales, None if self.zeros is None else -scales * self.zeros)

    def flaw(self) -> str | None:
        """What makes this matrix unfit to run, if anything does."""
        if self.format in ("fp8", "int4") and not (self.scales.abs() < SCALE_LIMIT).all():
            return f"a scale that is not a number smaller than {SCALE_LIMIT}"
        if not self.scales.isfinite().all():
            return "a scale that is not a number"
        if self.format == "fp8" and (self.codes & 0x7F).max() == 0x7F:
            return "a weight that is not a number"
        if self.format.startswith("nvfp4") and self.multiples is not None and self.multiples.max() >= 0x7F:
            return "a scale that is negative, or not a number"
        return None


def keeps_runs(columns: Tensor, format: Format) -> bool:
    """Whether this order of columns leaves together those that share a scale."""
    width = ENCODINGS[format].column_multiple
    whole = columns[::width, None] // width * width + torch.arange(width, device=columns.device)
    return torch.equal(columns, whole.flatten()[: len(columns)])


def e2m1(codes: Tensor) -> Tensor:
    """At the top of an FP16's mantissa and the bottom of its exponent, a code's bits mean its value over 2**14."""
    bits = codes.to(torch.int16)
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float().mul_(2**14)


def stack(parts: Sequence[Quantised]) -> Quantised:
    """The rows of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    return parts[0].with_parts([torch.cat(like) for like in zip(*(part.parts for part in parts), strict=True)])


def group_count(columns: int) -> int:
    return -(-columns // GROUP)


def grouped(values: Tensor, size: int = GROUP) -> Tensor:
    """[..., columns] as [..., groups, size], filled up with zeros."""
    missing = -values.shape[-1] % size
    return torch.unflatten(F.pad(values, (0, missing)) if missing else values, -1, (-1, size))


def bit_fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest `bits` first, then their next, and so on."""
    runs = torch.unflatten(packed, 1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1)


def slabs(matrix: Tensor) -> Iterator[slice]:
    """Runs of rows, each small enough that its FP32 temporaries don't matter."""
    step = max(1, _SLAB_VALUES[matrix.device.type] // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))
