"""gpt-oss."""

from dataclasses import replace

from ..config import Config
from ..spec import CLAMPED_GATE_SLOPE, ModelSpec
from ..tensor_names import TensorNames
from .common import read_decoder, read_experts, read_window, read_windows

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_NAMES = TensorNames(router="mlp.router", interleaved_experts=True)


def gpt_oss(config: Config) -> ModelSpec:
    absent = {"rope_theta": 150_000, "rope_parameters": _YARN, "rms_norm_eps": 1e-5}
    config = replace(config, values={**config.values, **{key: config.get(key, value) for key, value in absent.items()}})
    spec, bias = read_decoder(config, positions=131_072, kv_heads=8, head_dim=64), config.flag("attention_bias", True)
    config.only("swiglu_alpha", CLAMPED_GATE_SLOPE)
    layers, limit = len(spec.layers), config.number("swiglu_limit", 7)
    experts = read_experts(config, active=4, intermediate=config.integer("intermediate_size"))
    return (
        replace(spec, names=_NAMES)
        .with_attention(qkv_bias=bias, out_bias=bias, sinks=True)
        .with_windows(read_windows(config, layers, read_window(config, 128), range(0, layers, 2)))
        .with_ffns([replace(experts, bias=True, gate_limit=limit, router_bias=True)] * layers)
    )
