"""Llama, and the families that differ little from it."""

from dataclasses import replace

from ..config import Config
from ..rope import rope_kind, rope_settings
from ..spec import ModelSpec, Rope
from .common import all_but_every, read_decoder, read_window, read_windows, with_names, with_sizes

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def llama(config: Config) -> ModelSpec:
    bias = config.flag("attention_bias")
    spec = read_decoder(config, positions=2048).with_attention(qkv_bias=bias, out_bias=bias)
    return spec.with_ffns(replace(layer.ffn, bias=config.flag("mlp_bias")) for layer in spec.layers)


def mistral(config: Config) -> ModelSpec:
    spec = read_decoder(config, positions=131_072, kv_heads=8)
    layers = len(spec.layers)
    return spec.with_windows(read_windows(config, layers, read_window(config), range(layers)))


def ministral3(config: Config) -> ModelSpec:
    config = with_sizes(config, 4096, 14_336, 34, 32, 131_072, rms_norm_eps=1e-5, rope_parameters=_MINISTRAL3_ROPE)
    spec = read_decoder(config, positions=262_144, kv_heads=8, head_dim=128)
    rope, settings = spec.attention.rope, rope_settings(config)
    if settings.get("llama_4_scaling_beta"):
        growth = settings.number("llama_4_scaling_beta", maximum=100)
        rope = replace(rope, query_growth=growth, trained=settings.integer("original_max_position_embeddings"))
    return spec.with_attention(rope=rope, window=read_window(config, None))


def phi3(config: Config) -> ModelSpec:
    config = with_sizes(config, 3072, 8192, 32, 32, 32_064, rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    if rope_kind(settings := rope_settings(config)) in ("su", "yarn"):  # LongRoPE's earlier names.
        config = replace(config, values={**config.values, "rope_scaling": {**settings.values, "rope_type": "longrope"}})
    spec = read_decoder(config, positions=4096, partial_rope=True).with_attention(window=read_window(config, None))
    return with_names(spec, qkv=("self_attn.qkv_proj",), gate_up=("gate_up_proj",))


def smollm3(config: Config) -> ModelSpec:
    absent = {"num_key_value_heads": 4, "max_position_embeddings": 32_768, "tie_word_embeddings": True}
    spec = llama(config := with_sizes(config, 2048, 11_008, 36, 16, 128_256, rope_theta=2e6, **absent))
    layers, still = len(spec.layers), Rope((0.0,) * (spec.attention.head_dim // 2))
    turns = config.get("no_rope_layers", all_but_every(config.integer("no_rope_layer_interval", 4), layers))
    if not isinstance(turns, list) or len(turns) < layers or any(each not in (0, 1) for each in turns):
        raise config.wrong("no_rope_layers", f"{layers} entries, each 1 for a layer with RoPE or 0 for one without")
    slide = [index for index in range(layers) if config.flag("use_sliding_window") and not turns[index]]
    spec = spec.with_windows(read_windows(config, layers, read_window(config, None), slide))
    return spec.with_layers(each if turns[i] else each.with_attention(rope=still) for i, each in enumerate(spec.layers))
