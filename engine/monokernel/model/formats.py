"""The formats in which the kernel holds a quantised matrix. kernels/formats/ lays each one out."""

from dataclasses import dataclass
from typing import Literal

Format = Literal[
    "fp8",
    "int4",
    "int4_g32",
    "mxfp4",
    "nvfp4",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q4_k",
    "q5_k",
    "q6_k",
    "nvfp4_short",
    "q4_k_short",
    "q5_k_short",
    "q6_k_short",
]

GROUP = 64  # Columns in one of the kernel's K-tiles. In fp8 and int4 they share a scale.
MX_GROUP = 32
SUPER_BLOCK = 256


@dataclass(frozen=True)
class Encoding:
    bits: int  # Of a code.
    group: int  # Columns that share a scale.
    tile_bytes: float  # For GROUP columns of a row, with their scales.
    block: int = 0  # Columns that share a second scale, of which their groups' are multiples.

    @property
    def column_multiple(self) -> int:
        """A matrix can be cut between such runs of columns, and between any rows."""
        return self.block or self.group


ENCODINGS: dict[Format, Encoding] = {
    "fp8": Encoding(8, GROUP, 66),
    "int4": Encoding(4, GROUP, 36),
    "int4_g32": Encoding(4, 32, 38),
    "mxfp4": Encoding(4, MX_GROUP, 34),
    "nvfp4": Encoding(4, 16, 37, SUPER_BLOCK),
    "q4_0": Encoding(4, 32, 36),
    "q4_1": Encoding(4, 32, 40),
    "q5_0": Encoding(5, 32, 44),
    "q5_1": Encoding(5, 32, 48),
    "q8_0": Encoding(8, 32, 68),
    "q4_k": Encoding(4, 32, 36, SUPER_BLOCK),
    "q5_k": Encoding(5, 32, 44, SUPER_BLOCK),
    "q6_k": Encoding(6, 16, 52.5, SUPER_BLOCK),
    "nvfp4_short": Encoding(4, 16, 40, GROUP),
    "q4_k_short": Encoding(4, 32, 39, GROUP),
    "q5_k_short": Encoding(5, 32, 47, GROUP),
    "q6_k_short": Encoding(6, 16, 54, GROUP),
}
# The same values with the second scale repeated in each K-tile, for a matrix whose columns don't keep to whole blocks.
SHORT: dict[Format, Format] = {"nvfp4": "nvfp4_short", "q4_k": "q4_k_short", "q5_k": "q5_k_short", "q6_k": "q6_k_short"}


def needs_bfloat16(format: Format | None) -> bool:
    """The kernel makes operands of E2M1 codes only in BF16, and FP16 lacks the range of MXFP4's scales."""
    return "fp4" in (format or "")


def matrix_bytes(values: int, format: Format | None, value_bytes: int = 2) -> int:
    return int(values * ENCODINGS[format].tile_bytes) // GROUP if format else values * value_bytes
