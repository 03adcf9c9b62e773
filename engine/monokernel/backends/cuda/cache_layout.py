"""What kernels/attention/cache.cuh is told of the layout that reference/cache.py gives."""

from itertools import accumulate
from math import prod

from ...model.kv import ring_positions
from ...model.spec import ModelSpec
from ...reference.cache import PositionShape, runs


def declare_cache(spec: ModelSpec) -> list[str]:
    ringed = [run.ringed * prod(run.shape) for run in runs(spec) for _ in run.layers] if ring_positions(spec) else []
    before = ", ".join(map(str, accumulate(ringed, initial=0)))
    return [
        f"[[maybe_unused]] constexpr bool kFp8Cache = {str(spec.kv_format == 'fp8').lower()};",
        f"[[maybe_unused]] constexpr int kRingPositions = {ring_positions(spec)};",
        f"[[maybe_unused]] __constant__ const u32 kRingedValuesBefore[] = {{{before}}};  // By layer, in stack order.",
    ]


def stack_constants(spec: ModelSpec) -> dict[PositionShape, dict[str, float]]:
    """For each stack, the layers of the earlier ones, and the values that a position has in those."""
    stacks: dict[PositionShape, dict[str, float]] = {}
    layers = values = 0
    for run in runs(spec):
        stacks.setdefault(run.shape, {"first": layers, "values_before": values})
        layers, values = layers + len(run.layers), values + len(run.layers) * prod(run.shape)
    return stacks
