"""The kernel's settings, as measured with benchmarks/tune.py."""

from dataclasses import dataclass

from ..spec import ModelSpec


@dataclass(frozen=True)
class Tuning:
    """Choices that change speed and nothing else, beyond rounding."""

    warps: int = 8
    row_multiple: int = 4  # A block's rows of the residual come in multiples of this; 0 uses every SM instead.

    # The feeder.
    slot_bytes: int = 16384
    in_flight_kb: int = 32  # Copies under way at once. More would queue in front of the hand-offs.
    ahead: int = 0  # Slots' worth of weights to prefetch into L2 while the ring is full.
    pace_cycles: int = 1200  # Between prefetches: about what an H100 takes to give every SM a slot.

    # Products.
    depth: int = 2  # Steps that a warp takes from the ring at a time.
    quantised_depth: int = 3
    batch_rows: int = 144  # Rows whose sums are finished together.
    resident_registers: int = 96  # The most that a matrix may take to wait in registers.

    # Attention.
    narrow_splits: int = 8  # The most splits that the output projection merges by itself.
    split_tiles: int = 8  # Tiles of 16 positions in a narrow split, until there are that many splits.
    wide_from: int = 2048  # Beyond this many positions, attention takes every block.
    tiles_ahead: int = 3  # Tiles that a warp prefetches into L2.

    # Hand-offs.
    boards: int = 1  # Copies of the mailboxes that every block reads.
    hinted: bool = False  # Watch a count of finished blocks before polling their data,
    hint_slack: int = 0  # until all but this many are in.
    most_polls: int = 1 << 24  # Before a wait gives up: some seconds.


def tuning_for(spec: ModelSpec) -> Tuning:
    """A small model waits only on hand-offs. A large one must also keep memory busy through them."""
    if spec.parameters_per_layer < 8_000_000:
        return Tuning()
    hinted = spec.layer_format != "fp8"  # With FP8, the count's register would make the kernel spill.
    return Tuning(ahead=8, in_flight_kb=48, hinted=hinted, hint_slack=32)
