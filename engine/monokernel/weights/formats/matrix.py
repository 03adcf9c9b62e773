"""The one form of every quantised matrix that the kernel holds, whoever quantised it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.formats import ENCODINGS, GROUP, MX_GROUP, Format

__all__ = ["GROUP", "SCALE_LIMIT", "Format", "Quantised", "e2m1", "group_count", "grouped", "slabs", "stack"]

SCALE_LIMIT = 128  # The kernel folds a power of two into each scale, which must not overflow.
_SLAB_VALUES = {"cpu": 1 << 18, "cuda": 1 << 25}  # A CPU's cache; enough to hide a GPU's launches.


@dataclass(frozen=True)
class Quantised:
    """Each GROUP columns of a row share a scale, and a row's last group may be short.

    In MXFP4 each MX_GROUP columns do, and the scales are BF16 powers of two, of any size.
    """

    format: Format
    codes: Tensor  # uint8 [rows, columns]: an E4M3 byte that is never NaN, a value from 0 to 15, or an E2M1 nibble.
    scales: Tensor  # BF16 or FP16 [rows, groups], smaller than SCALE_LIMIT in size. Wider scales are repeated.
    zeros: Tensor | None = None  # int4 only: uint8 [rows, groups], from 0 to 16.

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
        return self._with(lambda part: part[rows])

    def take_columns(self, columns: slice | Tensor) -> "Quantised":
        """In whole runs of `column_multiple`, of which the matrix's last may be short."""
        width, total = self.column_multiple, self.shape[1]
        taken = torch.arange(total, device=self.codes.device)[columns]
        runs = taken[::width] // width
        whole = (runs[:, None] * width + torch.arange(width, device=runs.device)).flatten()
        if not torch.equal(taken, whole[: len(taken)]) or (len(taken) % width and taken[-1] + 1 < total):
            raise ValueError(f"a matrix in {self.format} is cut only between runs of {width} columns")

        def of_runs(part: Tensor) -> Tensor:
            return torch.unflatten(part, 1, (-(-total // width), -1))[:, runs].flatten(1)

        return self._with(lambda part: part[:, columns] if part is self.codes else of_runs(part))

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        return Quantised(self.format, *map(change, self.parts))

    def dequantise(self) -> Tensor:
        """float(code) * scale or (code - zero) * scale, rounded once to the scales' dtype, as in the kernel."""
        plain = torch.empty_like(self.codes, dtype=self.scales.dtype)
        for rows in slabs(plain):
            if self.format == "mxfp4":
                values = torch.unflatten(e2m1(self.codes[rows]), -1, (-1, MX_GROUP))
            elif self.zeros is None:
                values = grouped(self.codes[rows].view(torch.float8_e4m3fn).float())
            else:
                values = grouped(self.codes[rows].float()).sub_(self.zeros[rows, :, None])
            plain[rows] = values.mul_(self.scales[rows, :, None]).flatten(1)[:, : plain.shape[1]]
        return plain

    def flaw(self) -> str | None:
        """What makes this matrix unfit to run, if anything does."""
        if self.format == "mxfp4":
            return None if self.scales.isfinite().all() else "a scale that is not a number"
        if not (self.scales.abs() < SCALE_LIMIT).all():
            return f"a scale that is not a number smaller than {SCALE_LIMIT}"
        if self.format == "fp8" and (self.codes & 0x7F).max() == 0x7F:
            return "a weight that is not a number"
        return None


def e2m1(codes: Tensor) -> Tensor:
    """At the top of an FP16's mantissa and the bottom of its exponent, a code's bits mean its value over 2**14."""
    bits = codes.to(torch.int16)
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float().mul_(2**14)


def stack(parts: Sequence[Quantised]) -> Quantised:
    """The rows of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return Quantised(parts[0].format, codes, scales, torch.cat(zeros) if zeros else None)


def group_count(columns: int) -> int:
    return -(-columns // GROUP)


def grouped(values: Tensor) -> Tensor:
    """[..., columns] as [..., groups, GROUP], filled up with zeros."""
    missing = -values.shape[-1] % GROUP
    return torch.unflatten(F.pad(values, (0, missing)) if missing else values, -1, (-1, GROUP))


def slabs(matrix: Tensor) -> Iterator[slice]:
    """Runs of rows, each small enough that its FP32 temporaries don't matter."""
    step = max(1, _SLAB_VALUES[matrix.device.type] // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))
