"""How a model's keys and values are kept: in what format, and how many positions of a windowed layer."""

from dataclasses import replace
from itertools import takewhile
from math import pi

from ..errors import ModelError
from .mixers import Attention
from .spec import LayerSpec, ModelSpec

WIDENED_VALUES = 1 << 26  # PyTorch widens this many of an FP8 cache at a time, unless one KV head has more.
_DRAFT_POSITIONS = 16  # A step writes its drafts after its root, whatever becomes of them.
# A pair of channels that RoPE turns by less than this in 32,768 positions stays nearer to its bias than to zero.
_SLOW_FREQUENCY = pi / 3 / 32_768


def with_kv(spec: ModelSpec, format: str | None) -> ModelSpec:
    """What `--kv` does. FP8 is E4M3 without scales, which saturates at 448."""
    if format is None:
        return spec
    if format != "fp8":
        raise ModelError(f"kv is {format!r}; use 'fp8', or leave it out for 16 bits")
    return replace(spec.with_layers(map(_centred, spec.layers)), kv_format="fp8")


def kv_note(spec: ModelSpec) -> str | None:
    if spec.kv_format and any(isinstance(mixer := kind.mixer, Attention) and _biased(mixer) for kind in spec.kinds):
        return (
            "This model's keys have biases, which can be too large for an FP8 cache (Qwen2.5's reach hundreds), "
            "so compare its answers with and without --kv fp8."
        )
    return None


def value_bytes(spec: ModelSpec) -> int:
    """Of one cached key's or value's channel."""
    return 1 if spec.kv_format else 2


def ring_positions(spec: ModelSpec) -> int:
    """The most that a windowed layer keeps, position p in slot p modulo this. 0 where every layer keeps them all."""
    window = max(spec.windows)
    positions = window + spec.rewind + _DRAFT_POSITIONS
    return positions if window and positions < spec.max_positions else 0


def ringed_values(spec: ModelSpec) -> int:
    """The part of `spec.cached_values` that goes to rings."""
    return sum(layer.mixer.cached_values for layer in spec.layers if layer.mixer.window) if ring_positions(spec) else 0


def held_values(spec: ModelSpec, context: int) -> int:
    """Keys' and values' channels, in a cache for this many positions."""
    return spec.cached_values * context - ringed_values(spec) * max(0, context - ring_positions(spec))


def earliest_cut(spec: ModelSpec, reached: int) -> int:
    """The least length, other than 0, from which a cache can go on once it has ever held `reached` positions."""
    ring = ring_positions(spec)
    return reached - spec.rewind if 0 < ring < reached + _DRAFT_POSITIONS else 0


def _biased(mixer: Attention) -> bool:
    return mixer.qkv_bias and not mixer.qk_norm


def _centred(layer: LayerSpec) -> LayerSpec:
    """Softmax ignores a vector that all keys share, unless there is a sink. FP8 would spend its three bits on it."""
    if not isinstance(mixer := layer.mixer, Attention) or not _biased(mixer) or mixer.sinks:
        return layer
    slow = takewhile(lambda frequency: frequency <= _SLOW_FREQUENCY, reversed(mixer.rope.frequencies))
    return layer.with_attention(centred_pairs=len(list(slow)))
