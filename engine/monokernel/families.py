"""config.json -> ModelSpec. The only file that knows the families' names."""

from collections.abc import Callable
from dataclasses import replace

from .files import Config
from .formats.schemes import read_scheme
from .rope import read_rope
from .spec import Dtype, ModelSpec


def read_spec(config: Config) -> ModelSpec:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise config.wrong("model_type", f"a supported family: {', '.join(FAMILIES)}")
    scheme = read_scheme(config)
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.wrong("hidden_act", "silu, the only activation supported")
    if config.get("rope_interleaved"):
        raise config.wrong("rope_interleaved", "false: interleaved RoPE is not supported")
    return replace(FAMILIES[family](config), layer_format=scheme.format if scheme else None)


def llama(config: Config) -> ModelSpec:
    bias = config.flag("attention_bias")
    return replace(_decoder(config, positions=2048), qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias"))


def mistral(config: Config) -> ModelSpec:
    spec = _decoder(config, positions=131_072, kv_heads=8)
    return replace(spec, windows=_windows(config, spec.layers, _window(config), first=0))


def qwen2(config: Config) -> ModelSpec:
    return replace(_qwen(config), qkv_bias=True)


def qwen3(config: Config) -> ModelSpec:
    bias = config.flag("attention_bias")
    return replace(_qwen(config, head_dim=128), qkv_bias=bias, out_bias=bias, qk_norm=True)


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
}


def _qwen(config: Config, head_dim: int | None = None) -> ModelSpec:
    spec = _decoder(config, positions=32_768, kv_heads=32, head_dim=head_dim)
    if not config.flag("use_sliding_window"):
        return spec
    first = config.integer("max_window_layers", 28, minimum=0)
    return replace(spec, windows=_windows(config, spec.layers, _window(config), first))


def _decoder(config: Config, positions: int, kv_heads: int | None = None, head_dim: int | None = None) -> ModelSpec:
    """What the families share. The arguments are a family's values for absent settings."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    layers = config.integer("num_hidden_layers")
    if "num_key_value_heads" in config.values or kv_heads is None:
        kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = config.integer("head_dim", head_dim or hidden // heads)
    if head_dim % 2:
        raise config.wrong("head_dim", "even")
    rope, positions = read_rope(config, head_dim, config.integer("max_position_embeddings", positions))
    return ModelSpec(
        hidden=hidden,
        intermediate=config.integer("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=config.integer("vocab_size"),
        max_positions=positions,
        rms_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        windows=(0,) * layers,
        dtype=_dtype(config),
        tied=config.flag("tie_word_embeddings"),
    )


def _dtype(config: Config) -> Dtype:
    key = "torch_dtype" if config.get("dtype") is None else "dtype"
    name: Dtype = config.get(key, "float32")
    if name not in ("bfloat16", "float16", "float32"):
        raise config.wrong(key, "bfloat16, float16 or float32")
    return name


def _window(config: Config) -> int:
    """Absent means 4096, and null means none."""
    return 0 if config.values.get("sliding_window", 4096) is None else config.integer("sliding_window", 4096)


def _windows(config: Config, layers: int, window: int, first: int) -> tuple[int, ...]:
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", [sliding if index >= first else full for index in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (full, sliding) for kind in kinds):
        raise config.wrong("layer_types", f"{layers} entries, each {full} or {sliding}")
    return tuple(window if kind == sliding else 0 for kind in kinds)
