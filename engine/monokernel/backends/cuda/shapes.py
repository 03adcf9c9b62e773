"""Matrices and vectors as the kernel holds them: padded, and dealt to a grid of blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, prod

from ...model.formats import ENCODINGS, GROUP, Format
from .tuning import Tuning

TILE_ROWS, PART_COLUMNS = 16, 32


@dataclass(frozen=True)
class Matrix:
    """As kernels/pipeline/matrix.cuh deals it out."""

    rows: int
    columns: int
    format: Format | None
    run: int = 1
    heads: int = 0  # Of a block-diagonal one.

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def max_rows(self, blocks: int) -> int:
        if self.heads:
            return round_up(ceil(self.rows // self.heads / (blocks // self.heads)), 2)
        return ceil(self.rows / self.run / blocks) * self.run

    def rows_of(self, block: int, blocks: int) -> range:
        rows = blocks * self.max_rows(blocks) if self.heads else self.rows
        return range(*(rows // self.run * edge // blocks * self.run for edge in (block, block + 1)))

    def bytes_of(self, rows: int) -> int:
        """Of that many of one block's. A quantised format pads the last tile."""
        if not self.format:
            return 2 * rows * self.columns
        encoding = ENCODINGS[self.format]
        width = max(GROUP, encoding.block)
        return self.columns // width * round_up(int(round_up(rows, 2) * encoding.tile_bytes * width) // GROUP, 16)

    def packed_bytes(self, blocks: int) -> int:
        return sum(self.bytes_of(len(self.rows_of(block, blocks))) for block in range(blocks))


@dataclass(frozen=True)
class Vector:
    """Any weight that is not streamed."""

    shape: tuple[int, ...]
    fp32: bool = False

    @property
    def halves(self) -> int:
        """Its size in 16-bit values."""
        return prod(self.shape) * (1 + self.fp32)


Vectors = Mapping[str, Vector]


@dataclass(frozen=True)
class Grid:
    """What all the layers of a build share."""

    hidden: int  # Padded with zeros to whole K-tiles, as is an MLP's width.
    tile_k: int
    format: Format | None  # Of all but the experts, and what is never quantised.
    fp32_norms: bool
    blocks: int
    tuning: Tuning
    step_tokens: int

    def norm(self, size: int) -> Vector:
        return Vector((size,), self.fp32_norms)


def halves_of(vectors: Vectors) -> int:
    return sum(vector.halves for vector in vectors.values())


def round_up(size: int, multiple: int) -> int:
    return ceil(size / multiple) * multiple


def tile_k(format: Format | None) -> int:
    return GROUP if format else PART_COLUMNS
