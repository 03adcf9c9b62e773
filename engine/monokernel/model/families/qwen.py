"""Qwen2 and Qwen3, and the hybrids of attention and delta nets, Qwen3-Next and Qwen3.5."""

from dataclasses import replace

from ..config import Config
from ..mixers import DeltaNet
from ..spec import Experts, ModelSpec
from ..tensor_names import MtpNames
from .common import (
    all_but_every,
    read_decoder,
    read_experts,
    read_layer_types,
    read_window,
    read_windows,
    with_names,
    with_sizes,
)

_MTP = MtpNames("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")


def qwen2(config: Config) -> ModelSpec:
    return _dense(config).with_attention(qkv_bias=True)


def qwen3(config: Config) -> ModelSpec:
    bias = config.flag("attention_bias")
    return _dense(config, head_dim=128).with_attention(qkv_bias=bias, out_bias=bias, qk_norm=True)


def qwen3_moe(config: Config) -> ModelSpec:
    spec, bias = read_decoder(config, positions=32_768, kv_heads=4), config.flag("attention_bias")
    window = read_window(config) if config.flag("use_sliding_window") else 0
    spec = spec.with_attention(qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
    if not (routed := _routed_layers(config, len(spec.layers))):
        return spec
    experts = read_experts(config, active=8, intermediate=config.integer("moe_intermediate_size", 768))
    experts = replace(experts, renormalise=config.flag("norm_topk_prob"))
    return spec.with_ffns(experts if index in routed else layer.ffn for index, layer in enumerate(spec.layers))


def qwen3_5(config: Config) -> ModelSpec:
    return _hybrid(with_sizes(config, 4096, 12_288, 32, 16, 248_320), kv_heads=4)


def qwen3_5_moe(config: Config) -> ModelSpec:
    spec = _hybrid(config := with_sizes(config, 2048, 1, 40, 16, 248_320), kv_heads=2)  # It has no dense MLP.
    config.only("mlp_only_layers", [])
    config.only("norm_topk_prob", True)
    return spec.with_ffns([_with_shared_expert(config, count=256, active=8)] * len(spec.layers))


def qwen3_next(config: Config) -> ModelSpec:
    spec = _hybrid(config := with_sizes(config, 2048, 5632, 48, 16, 151_936), kv_heads=2)
    routed, experts = _routed_layers(config, len(spec.layers)), _with_shared_expert(config, count=512, active=10)
    spec = spec.with_ffns(experts if index in routed else layer.ffn for index, layer in enumerate(spec.layers))
    return with_names(spec, grouped_delta_net=True)


def _hybrid(config: Config, kv_heads: int) -> ModelSpec:
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "silu", "swish")
    config, bias = config.with_defaults(partial_rotary_factor=0.25), config.flag("attention_bias")
    spec = read_decoder(config, positions=32_768, kv_heads=kv_heads, head_dim=256, partial_rope=True)
    spec = spec.with_attention(qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
    net = DeltaNet(
        key_heads=config.integer("linear_num_key_heads", 16, like="num_attention_heads"),
        value_heads=config.integer("linear_num_value_heads", 32, like="num_attention_heads"),
        key_dim=config.integer("linear_key_head_dim", 128, like="head_dim"),
        value_dim=config.integer("linear_value_head_dim", 128, like="head_dim"),
        conv_width=config.integer("linear_conv_kernel_dim", 4, like="head_dim"),
    )
    if net.value_heads % net.key_heads:
        raise config.wrong("linear_num_key_heads", f"a divisor of linear_num_value_heads ({net.value_heads})")
    usual = all_but_every(config.integer("full_attention_interval", 4), len(spec.layers))
    pairs = zip(spec.layers, read_layer_types(config, "linear_attention", usual), strict=True)
    spec = spec.with_layers(replace(layer, mixer=net) if linear else layer for layer, linear in pairs)
    return with_names(spec, zero_centred_norms=True, mtp=_MTP)


def _with_shared_expert(config: Config, count: int, active: int) -> Experts:
    experts = read_experts(config, active, config.integer("moe_intermediate_size", 512), count)
    shared = config.integer("shared_expert_intermediate_size", 512, like="intermediate_size")
    return replace(experts, renormalise=config.flag("norm_topk_prob", True), shared=shared, shared_gate=True)


def _routed_layers(config: Config, layers: int) -> set[int]:
    listed, step = config.get("mlp_only_layers", []), config.integer("decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(index) is not int for index in listed):
        raise config.wrong("mlp_only_layers", "a list of layer numbers")
    return set(range(step - 1, layers, step)).difference(listed)


def _dense(config: Config, head_dim: int | None = None) -> ModelSpec:
    spec = read_decoder(config, positions=32_768, kv_heads=32, head_dim=head_dim)
    if not config.flag("use_sliding_window"):
        return spec
    first, layers = config.integer("max_window_layers", 28, minimum=0), len(spec.layers)
    return spec.with_windows(read_windows(config, layers, read_window(config), range(first, layers)))
