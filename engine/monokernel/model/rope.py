"""A config's rotary embedding, as one frequency per channel pair. FP32 throughout, as the models were trained."""

import math
import reprlib
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .config import MOST_INTEGER, Config
from .spec import Rope


def read_rope(config: Config, head_dim: int, max_positions: int, partial: bool = False) -> tuple[Rope, int]:
    """The embedding, and the positions that it reaches: YaRN stretches a model past `max_positions`.

    Only in a family that has `partial` RoPE may some channels stay unturned.
    """
    inner = rope_settings(config)
    if any(isinstance(value, dict) for value in inner.values.values()):
        raise UnsupportedError(f"{inner.source}: this family has no RoPE settings that differ by layer type")
    kind = rope_kind(inner)
    if not isinstance(kind, str) or kind not in _KINDS:
        raise UnsupportedError(
            f"{inner.source}: RoPE kind {reprlib.repr(kind)} is not supported; use {', '.join(_KINDS)}"
        )
    turned = rotary_dim(config, head_dim)
    if turned != head_dim and not partial and kind != "proportional":
        raise _holder(config, "partial_rotary_factor").unsupported("partial_rotary_factor", "1 in this family")

    base = _holder(config, "rope_theta").number("rope_theta", 10_000, minimum=1.001)
    key = "original_max_position_embeddings"
    trained = config.integer(key, inner.integer(key, max_positions))
    if kind in ("yarn", "longrope"):
        inner = Config({**inner.values, "factor": _factor(inner, "factor", max_positions / trained)}, inner.source)
    if kind == "yarn":
        max_positions = min(max(max_positions, int(trained * _factor(inner))), MOST_INTEGER)

    def padded(frequencies: Tensor) -> tuple[float, ...]:
        return (*frequencies.tolist(), *[0.0] * ((head_dim - turned) // 2))

    steps = torch.arange(0, turned, 2, dtype=torch.float32)
    plain = 1.0 / base ** (steps / (head_dim if kind == "proportional" else turned))
    rope = Rope(padded(_KINDS[kind](inner, plain, base, trained)), _yarn_scale(inner) if kind == "yarn" else 1.0)
    if kind == "longrope":
        scale = math.sqrt(1 + math.log(max(_factor(inner), 1)) / math.log(max(trained, 2)))
        long = padded(plain / _factors(inner, "long_factor", len(plain)))
        rope = Rope(rope.frequencies, _factor(inner, "attention_factor", scale), trained, long)
    return rope, max_positions


def rope_settings(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_kind(settings: Config) -> object:
    return settings.get("rope_type", settings.get("type", "default"))


def rotary_dim(config: Config, head_dim: int) -> int:
    """How many of a head's channels turn."""
    key = "partial_rotary_factor"
    turned = int(head_dim * _holder(config, key).number(key, 1, maximum=1))
    if turned % 2 or not turned:
        raise _holder(config, key).wrong(key, f"a share of a head's {head_dim} channels that makes whole pairs")
    return turned


def yarn_magnitude(settings: Config, key: str | None = None) -> float:
    """How much YaRN enlarges queries and keys, by the multiplier that `key` names."""
    return 1 + 0.1 * math.log(max(_factor(settings), 1)) * (_factor(settings, key) if key else 1)


def _holder(config: Config, key: str) -> Config:
    """RoPE's own section outranks the top level."""
    inner = rope_settings(config)
    return config if inner.get(key) is None else inner


def _factors(settings: Config, key: str, pairs: int) -> Tensor:
    listed = settings.get(key)
    if not isinstance(listed, list) or len(listed) != pairs:
        raise settings.wrong(key, f"a list of {pairs} numbers")
    return torch.tensor([_factor(Config({key: each}, settings.source), key) for each in listed])


def _factor(settings: Config, key: str = "factor", default: float | None = None) -> float:
    """Past these bounds, angles or attention scores would overflow."""
    return settings.number(key, default, minimum=1e-3, maximum=1e6)


def _default(settings: Config, plain: Tensor, base: float, trained: int) -> Tensor:
    return plain


def _linear(settings: Config, plain: Tensor, base: float, trained: int) -> Tensor:
    return plain / _factor(settings)


def _llama3(settings: Config, plain: Tensor, base: float, trained: int) -> Tensor:
    """Pairs that turned often within the trained length stay as they are; those that hardly turned are slowed."""
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if many < few:
        raise settings.wrong("high_freq_factor", "at least low_freq_factor")
    turns = trained / (2 * math.pi / plain)
    return _blend(settings, plain, kept=(turns - few) / max(many - few, 1e-9))


def _yarn(settings: Config, plain: Tensor, base: float, trained: int) -> Tensor:
    """As llama3, but the blend is linear in the pair's index."""

    def pair_turning(turns: float) -> float:
        return len(plain) * math.log(trained / (2 * math.pi * turns)) / math.log(base)

    first, last = pair_turning(settings.number("beta_fast", 32)), pair_turning(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return _blend(settings, plain, kept=1 - (torch.arange(len(plain)) - first) / (last - first or 1e-3))


def _blend(settings: Config, plain: Tensor, kept: Tensor) -> Tensor:
    kept = kept.clamp(0, 1)
    return (1 - kept) * plain / _factor(settings) + kept * plain


def _yarn_scale(settings: Config) -> float:
    scale = yarn_magnitude(settings)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = yarn_magnitude(settings, "mscale") / yarn_magnitude(settings, "mscale_all_dim")
    return _factor(settings, "attention_factor", scale)


def _longrope(settings: Config, plain: Tensor, base: float, trained: int) -> Tensor:
    return plain / _factors(settings, "short_factor", len(plain))


def _proportional(settings: Config, plain: Tensor, base: float, trained: int) -> Tensor:
    return plain / _factor(settings, default=1)


_KINDS: dict[str, Callable[[Config, Tensor, float, int], Tensor]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
