"""The kernel's settings, as measured with benchmarks/tune.py."""

from dataclasses import dataclass

from ..spec import ModelSpec


@dataclass(frozen=True)
class Tuning:
    """Choices that change speed and nothing else, beyond rounding. docs/kernel.md gives the reasons."""

    warps: int = 8
    slot_bytes: int = 16384
    in_flight_kb: int = 32  # Copies under way at once.
    depth: int = 2  # Steps that a warp takes from the ring at a time.
    batch_rows: int = 144  # Rows whose sums are finished together.
    resident_registers: int = 96  # The most that a matrix may take to wait in registers.
    narrow_splits: int = 8  # The most attention splits that the output projection merges by itself.
    split_tiles: int = 8  # Tiles of 16 positions in a narrow split, until there are that many splits.
    wide_from: int = 2048  # Beyond this many positions, attention takes every block.
    tiles_ahead: int = 3  # Tiles that a warp prefetches into L2.
    most_polls: int = 1 << 24  # Some seconds.
    hoist_addresses: bool = False
    hinted: bool = False
    hint_slack: int = 0
    eager_ahead: int = 0
    row_multiple: int = 4
    quantised_depth: int = 3
    boards: int = 1
    ahead: int = 0
    pace_cycles: int = 1200


def tuning_for(spec: ModelSpec) -> Tuning:
    if spec.parameters_per_layer < 8_000_000:
        return Tuning(boards=2)  # SMALL
    if spec.layer_format == "int4":
        return Tuning(ahead=12, in_flight_kb=48)  # INT4
    if spec.layer_format:
        return Tuning(ahead=12, in_flight_kb=48)  # FP8
    return Tuning(ahead=12, in_flight_kb=48)  # LARGE
