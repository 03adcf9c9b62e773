"""The settings that families share, and read alike."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..config import Config
from ..mixers import Attention, Mixer
from ..rope import read_rope, rotary_dim
from ..spec import Dtype, Experts, LayerSpec, Mlp, ModelSpec

MOST_LAYERS = 1024  # Eight times as many as any published model has.


def read_decoder(
    config: Config, positions: int, kv_heads: int | None = None, head_dim: int | None = None, partial_rope: bool = False
) -> ModelSpec:
    """What the families share. The numbers are a family's values for absent settings."""
    positions = config.integer("max_position_embeddings", positions)
    attention, positions = read_attention(config, positions, kv_heads, head_dim, partial_rope)
    spec = read_stack(config, attention, positions)
    if (turned := rotary_dim(config, attention.head_dim)) == attention.head_dim or not partial_rope:
        return spec
    return with_names(spec, rotary_dim=turned)


def read_attention(
    config: Config, positions: int, kv_heads: int | None = None, head_dim: int | None = None, partial_rope: bool = False
) -> tuple[Attention, int]:
    """With the positions that its RoPE reaches."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    if "num_key_value_heads" in config.values or kv_heads is None:
        kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = config.integer("head_dim", head_dim or hidden // heads)
    if head_dim % 2:
        raise config.wrong("head_dim", "even")
    rope, positions = read_rope(config, head_dim, positions, partial_rope)
    return Attention(heads, kv_heads, head_dim, rope), positions


def read_stack(config: Config, mixer: Mixer, positions: int) -> ModelSpec:
    """A model whose every layer has this mixer and a dense MLP."""
    eps = config.number("rms_norm_eps", 1e-6)
    return ModelSpec(
        hidden=config.integer("hidden_size"),
        layers=(LayerSpec(mixer, Mlp(config.integer("intermediate_size")), eps),) * count_layers(config),
        vocab=config.integer("vocab_size"),
        max_positions=positions,
        rms_eps=eps,
        dtype=_dtype(config),
        tied=config.flag("tie_word_embeddings"),
    )


def count_layers(config: Config) -> int:
    if (layers := config.integer("num_hidden_layers")) > MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"at most {MOST_LAYERS:,}")
    return layers


def with_sizes(config: Config, hidden: int, mlp: int, layers: int, heads: int, vocab: int, **more: Any) -> Config:
    """transformers' values for absent settings: a wrapper's text_config may leave out any that has its default."""
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    return config.with_defaults(**sizes, num_attention_heads=heads, **more)


def with_names(spec: ModelSpec, **changes: Any) -> ModelSpec:
    return replace(spec, names=replace(spec.names, **changes))


def read_experts(
    config: Config,
    active: int | None,
    intermediate: int,
    count: int | None = 128,
    keys: tuple[str, str] = ("num_experts", "num_experts_per_tok"),
) -> Experts:
    """`keys` name how many there are, and how many a token takes."""
    key = keys[0] if config.get("num_local_experts") is None else "num_local_experts"
    count = config.integer(key, count, like="num_experts")
    if config.get(keys[0], count) != count:
        raise config.wrong(keys[0], f"the same as num_local_experts ({count})")
    if (active := config.integer(keys[1], active)) > count:
        raise config.wrong(keys[1], f"at most {key} ({count})")
    return Experts(intermediate, count=count, active=active)


def read_window(config: Config, absent: int | None = 4096) -> int:
    """Null means none."""
    return 0 if config.values.get("sliding_window", absent) is None else config.integer("sliding_window", absent)


def read_windows(config: Config, layers: int, window: int, slide: Container[int]) -> tuple[int, ...]:
    """The layers in `slide` have the window, unless the config lists each one's kind."""
    slides = read_layer_types(config, "sliding_attention", [index in slide for index in range(layers)])
    return tuple(window * each for each in slides)


def read_layer_types(
    config: Config, kind: str, absent: list[bool], key: str = "layer_types", other: str = "full_attention"
) -> list[bool]:
    """Which layers are of this kind, and not of the other."""
    kinds = config.get(key, [kind if each else other for each in absent])
    if not isinstance(kinds, list) or len(kinds) != len(absent):
        raise config.wrong(key, f"{len(absent)} entries, each {other} or {kind}")
    if any(each not in (kind, other) for each in kinds):
        raise config.unsupported(key, f"a list of {other} and {kind} in this family")
    return [each == kind for each in kinds]


def all_but_every(interval: int, layers: int) -> list[bool]:
    return [(index + 1) % interval != 0 for index in range(layers)]


def _dtype(config: Config) -> Dtype:
    key = "torch_dtype" if config.get("dtype") is None else "dtype"
    name: Dtype = config.get(key, "float32")
    if name not in ("bfloat16", "float16", "float32"):
        raise config.wrong(key, "bfloat16, float16 or float32")
    return name
