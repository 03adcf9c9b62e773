"""The GPU memory that the kernel needs for a model, from its spec alone, and what to change where it has too little."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import prod

from .kv import WIDENED_VALUES, held_values, value_bytes
from .mixers import Attention, Mixer
from .spec import ModelSpec

_SPARE_BYTES = 600 << 20  # For prefill's activations and the libraries' workspaces,
_ROUTING_BYTES = 600 << 20  # and as much again for its tokens grouped by expert.
MOST_SNAPSHOTS = 4  # Of a conversation's recurrent state.
_CONTEXT_STEP = 256  # A suggested context is a multiple of this.


def cache_bytes(spec: ModelSpec, context: int) -> int:
    """One conversation's keys, values and recurrent states."""
    return value_bytes(spec) * held_values(spec, context) + 4 * spec.state_values * (1 + MOST_SNAPSHOTS)


def working_bytes(spec: ModelSpec) -> int:
    shapes = (shape for kind in spec.kinds for name, shape in kind.matrices(spec.hidden).items() if name != "router")
    return prefill_bytes(sum(map(prod, shapes)), routed=spec.experts is not None)


def prefill_bytes(dense_values: int, routed: bool) -> int:
    """It holds one layer of each kind's dense matrices, of this many values, twice over in 16 bits."""
    return _SPARE_BYTES + 2 * 2 * dense_values + routed * _ROUTING_BYTES


def kernel_bytes(spec: ModelSpec, context: int) -> int:
    """The least in which the kernel serves one request."""
    return spec.weight_bytes + cache_bytes(spec, context) + working_bytes(spec) + context_bytes(spec, context)


def context_bytes(spec: ModelSpec, context: int) -> int:
    """What grows with the longest text, beside its cache: RoPE's tables, and `widened_bytes`."""
    pairs = sum(len(rope.frequencies) + len(rope.long_frequencies) + bool(rope.query_growth) for rope in spec.ropes)
    return 8 * pairs * context + widened_bytes(spec, context)


def widened_bytes(spec: ModelSpec, context: int) -> int:
    """Prefill's 16-bit copy of a layer's FP8 keys and values."""
    mixers = [layer.mixer for layer in spec.layers] if spec.kv_format else []
    widened = (min(own.cached_values * context, max(WIDENED_VALUES, _head_values(own) * context)) for own in mixers)
    return 2 * max(widened, default=0)


def _head_values(mixer: Mixer) -> int:
    return 2 * mixer.head_dim if isinstance(mixer, Attention) else mixer.cached_values


def remedy(
    need: Callable[[str | None, int], int], room: int, weights: str | None, context: int, formats: Sequence[str]
) -> str | None:
    """The options that bring `need(weights, context)` within `room`, if any do. `formats` go from wide to narrow."""

    def shorter(format: str | None) -> int:
        steps = range(_CONTEXT_STEP, context, _CONTEXT_STEP)
        return _CONTEXT_STEP * bisect_right(steps, room, key=lambda tokens: need(format, tokens))

    def options(format: str | None, tokens: int) -> str:
        flags = [f"--weights {format}"] * (format != weights) + [f"--context {tokens}"] * (tokens != context)
        return f"{' '.join(flags)} ({gigabytes(need(format, tokens))})"

    narrower = [format for format in formats if need(format, context) < need(weights, context)]
    fixes = [options(format, context) for format in narrower if need(format, context) <= room][:1]
    if tokens := shorter(weights):
        fixes.append(options(weights, tokens))
    fixes = fixes or [options(format, tokens) for format in narrower if (tokens := shorter(format))]
    return " or ".join(fixes) or None


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
