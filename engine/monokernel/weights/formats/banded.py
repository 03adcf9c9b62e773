"""A matrix whose rows come in several formats, or in none."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from .matrix import Format, Quantised, stack

Band = Quantised | Tensor


@dataclass(frozen=True)
class Banded:
    """Neighbouring bands differ in format, and one may be of plain weights."""

    bands: tuple[Band, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(band.shape[0] for band in self.bands), self.bands[0].shape[1]

    def dequantise(self, dtype: torch.dtype | None = None) -> Tensor:
        plain = [band.to(dtype) if isinstance(band, Tensor) else band.dequantise(dtype) for band in self.bands]
        return torch.cat(plain) if len(plain) > 1 else plain[0]

    def take_rows(self, rows: slice | Tensor) -> "Coded":
        taken, starts = torch.arange(self.shape[0])[rows], [0, *accumulate(band.shape[0] for band in self.bands)]
        owners = torch.bucketize(taken, torch.tensor(starts[1:]), right=True)
        owners, counts = torch.unique_consecutive(owners, return_counts=True)
        runs = zip(owners.tolist(), torch.split(taken, counts.tolist()), strict=True)
        return join(_rows(self.bands[owner], run - starts[owner]) for owner, run in runs)


Coded = Quantised | Banded  # A matrix of a quantised model, as the kernel takes it.


def join(parts: Iterable[Band]) -> Coded:
    """The rows of each part in turn."""
    bands: list[Band] = []
    for _, alike in groupby(parts, format_of):
        run = list(alike)
        plain, coded = [x for x in run if isinstance(x, Tensor)], [x for x in run if isinstance(x, Quantised)]
        bands.append(stack(coded) if coded else torch.cat(plain) if len(plain) > 1 else plain[0])
    return bands[0] if len(bands) == 1 and isinstance(bands[0], Quantised) else Banded(tuple(bands))


def bands_of(matrix: Coded | Tensor) -> tuple[Band, ...]:
    return matrix.bands if isinstance(matrix, Banded) else (matrix,)


def format_of(band: Band) -> Format | None:
    return band.format if isinstance(band, Quantised) else None


def _rows(band: Band, rows: Tensor) -> Band:
    return band[rows] if isinstance(band, Tensor) else band.take_rows(rows)
