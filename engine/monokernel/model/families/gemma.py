"""Gemma 3 and Gemma 4."""

from dataclasses import replace
from typing import Any

from ..config import Config
from ..spec import Attention, ModelSpec
from ..tensor_names import TensorNames
from .common import (
    all_but_every,
    count_layers,
    read_attention,
    read_experts,
    read_layer_types,
    read_stack,
    read_window,
    with_names,
    with_sizes,
)

_NAMES = TensorNames(mlp_norm="pre_feedforward_layernorm", router="router.proj", experts="experts", shared="mlp")
_GEMMA4_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")


def gemma3(config: Config) -> ModelSpec:
    config = with_sizes(config, 2304, 9216, 26, 8, 262_208)
    config.only("use_bidirectional_attention", False)
    config.only("attn_logit_softcapping", None)
    ropes, window = config.section("rope_parameters"), read_window(config)
    if stray := ropes.values.keys() - _GEMMA4_ROPE.keys():
        raise ropes.unsupported(min(stray), "within the settings of a type of layer")
    near = {"rope_theta": config.get("rope_local_base_freq", 1e4), **ropes.section("sliding_attention").values}
    far = {"rope_theta": config.get("rope_theta", 1e6), **ropes.section("full_attention").values}
    sliding = replace(_attention(config, near), window=window)
    full = _attention(config, far | dict(config.section("rope_scaling").values))
    usual = all_but_every(config.integer("sliding_window_pattern", 6), count_layers(config))
    spec = _gemma(config, [sliding if each else full for each in read_layer_types(config, "sliding_attention", usual)])
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return with_names(spec.with_attention(scale=scale), zero_centred_norms=True)


def gemma4(config: Config) -> ModelSpec:
    absent = {"hidden_size_per_layer_input": 256, "rope_parameters": _GEMMA4_ROPE}
    config = with_sizes(config, 2304, 9216, 30, 8, 262_144, **absent)
    config.only("use_bidirectional_attention", "vision", False)
    config.only("hidden_size_per_layer_input", 0)
    config.only("num_kv_shared_layers", 0)
    ropes, window, alike = config.section("rope_parameters"), read_window(config, 512), config.flag("attention_k_eq_v")
    slides = [*read_layer_types(config, "sliding_attention", all_but_every(6, count_layers(config)))[:-1], False]
    mixers = []
    for sliding, sizes in zip(slides, _sizes_by_layer(config, slides), strict=True):
        if ropes.get(kind := "sliding_attention" if sliding else "full_attention") is None:
            raise ropes.wrong(kind, "an object")
        mixer = _attention(config, ropes.get(kind), **sizes)
        mixers.append(replace(mixer, window=window * sliding, scale=1.0, v_norm=True, v_from_k=alike and not sliding))
    spec = _gemma(config, mixers)
    if config.flag("enable_moe_block"):
        width, keys = config.integer("moe_intermediate_size"), ("num_experts", "top_k_experts")
        experts = read_experts(config, None, width, None, keys)
        experts = replace(experts, activation="gelu", shared=config.integer("intermediate_size"), apart=True)
        spec = spec.with_ffns([experts] * len(mixers))
    return spec.with_layers(replace(layer, scaled=True) for layer in spec.layers)


def _sizes_by_layer(config: Config, slides: list[bool]) -> list[dict[str, Any]]:
    """The settings in which each layer differs from the model."""
    if "per_layer_config" not in config.values:
        wide = {"head_dim": config.integer("global_head_dim", 512, like="head_dim")}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            wide["num_key_value_heads"] = config.integer("num_global_key_value_heads")
        return [{} if sliding else wide for sliding in slides]
    listed = config.section("per_layer_config")
    found: dict[str, dict[str, Any]] = {str(index): {} for index in range(len(slides))}
    for key in listed.values:
        own, number = listed.section(key), str(key).lstrip("0") or "0"
        if number not in found:
            raise config.wrong("per_layer_config", f"keyed by layer numbers under {len(slides)}")
        if stray := own.values.keys() - _BY_LAYER:
            raise own.unsupported(min(stray), f"absent: only {' and '.join(_BY_LAYER)} may differ by layer")
        found[number] = dict(own.values)
    return list(found.values())


def _attention(config: Config, rope: object, **sizes: Any) -> Attention:
    own = Config({**config.values, **sizes, "rope_scaling": None, "rope_parameters": rope}, config.source)
    (attention, _), bias = read_attention(own, _positions(config), 4, 256), config.flag("attention_bias")
    return replace(attention, qk_norm=True, qkv_bias=bias, out_bias=bias)


def _positions(config: Config) -> int:
    return config.integer("max_position_embeddings", 131_072)


def _gemma(config: Config, mixers: list[Attention]) -> ModelSpec:
    config.only("hidden_activation", "gelu_pytorch_tanh")
    spec = read_stack(config.with_defaults(tie_word_embeddings=True), mixers[0], _positions(config))
    layer = replace(spec.layers[0], ffn=replace(spec.layers[0].ffn, activation="gelu"), output_norms=True)
    softcap = None if config.get("final_logit_softcapping") is None else config.number("final_logit_softcapping")
    spec = replace(spec, names=_NAMES, embedding_scale=spec.hidden**0.5, softcap=softcap)
    return spec.with_layers(replace(layer, mixer=mixer) for mixer in mixers)
