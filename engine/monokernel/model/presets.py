"""Published models' shapes. Random weights in one of them time the real model without a download."""

from typing import Any

from .config import Config
from .families import read_spec
from .spec import ModelSpec

_QWEN2 = {"model_type": "qwen2", "vocab_size": 151_936, "rope_theta": 1e6, "max_position_embeddings": 32_768}
_QWEN3 = {**_QWEN2, "model_type": "qwen3", "max_position_embeddings": 40_960}
_SMOLLM2 = {"model_type": "llama", "vocab_size": 49_152, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
_LLAMA3 = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    },
}
_MISTRAL = {
    "model_type": "mistral",
    "vocab_size": 131_072,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e8,
    "max_position_embeddings": 32_768,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
_QWEN3_MOE = {
    **_QWEN3,
    "model_type": "qwen3_moe",
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "rope_theta": 1e7,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": False,
}
_DEVSTRAL = {
    "model_type": "ministral3",
    "max_position_embeddings": 393_216,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e8,
        "factor": 48,
        "original_max_position_embeddings": 8192,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30,
}
_GLM = {"model_type": "glm4_moe_lite", "rope_theta": 1e6, "tie_word_embeddings": False}
# The window, RoPE's base, the norms' epsilon, the first layers' rule and the head's form are likely, not confirmed.
_LANEFORMER = {
    "model_type": "laneformer",
    "vocab_size": 32_000,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "num_lanes": 8,
    "broadcast_delay": 2,
    "use_attention_comm": True,
    "use_mlp_comm": True,
    "use_early_comm": False,
    "pre_norm_lane_agg": False,
    "lm_head_type": "vocab_parallel",
    "sliding_window": 2048,
    "swa_layers": list(range(10)),
    "rope_theta": 10_000,
    "norm_eps": 1e-5,
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _shape(series: dict[str, Any], *sizes: int, **changes: Any) -> ModelSpec:
    config = {"dtype": "bfloat16", "tie_word_embeddings": True, **series, **dict(zip(_SIZES, sizes, strict=True))}
    return read_spec(Config(config | changes))


SHAPES: dict[str, ModelSpec] = {
    "devstral-small-2": _shape(_DEVSTRAL, 5120, 32768, 40, 32, 8),
    "gemma-4-31b": _shape(_GEMMA4, 5376, 21504, 60, 32, 16, num_global_key_value_heads=4),
    "glm-4.7-flash": _shape(_GLM, 2048, 10240, 47, 20, 20),
    "gpt-oss-20b": _shape(_GPT_OSS, 2880, 2880, 24, 64, 8, num_local_experts=32),
    "gpt-oss-120b": _shape(_GPT_OSS, 2880, 2880, 36, 64, 8, num_local_experts=128),
    "laneformer-2b": _shape(_LANEFORMER, 3072, 12288, 15, 32, 16),
    "llama-3.3-70b": _shape(_LLAMA3, 8192, 28672, 80, 64, 8, tie_word_embeddings=False),
    "mistral-small-24b": _shape(_MISTRAL, 5120, 32768, 40, 32, 8),
    "llama-3.2-1b": _shape(_LLAMA3, 2048, 8192, 16, 32, 8),
    "qwen2.5-coder-0.5b": _shape(_QWEN2, 896, 4864, 24, 14, 2),
    "qwen2.5-coder-1.5b": _shape(_QWEN2, 1536, 8960, 28, 12, 2),
    "qwen2.5-coder-7b": _shape(_QWEN2, 3584, 18944, 28, 28, 4, vocab_size=152_064, tie_word_embeddings=False),
    "qwen2.5-coder-32b": _shape(_QWEN2, 5120, 27648, 64, 40, 8, vocab_size=152_064, tie_word_embeddings=False),
    "qwen3-0.6b": _shape(_QWEN3, 1024, 3072, 28, 16, 8),
    "qwen3-1.7b": _shape(_QWEN3, 2048, 6144, 28, 16, 8),
    "qwen3-coder-30b-a3b": _shape(_QWEN3_MOE, 2048, 6144, 48, 32, 4),
    "qwen3.5-9b": _shape(_QWEN3_5, 4096, 12288, 32, 16, 4),
    "qwen3.5-27b": _shape(_QWEN3_5, 5120, 17408, 64, 24, 4, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _shape(_QWEN3_5, 2048, 512, 40, 16, 2, model_type="qwen3_5_moe_text"),
    "smollm2-135m": _shape(_SMOLLM2, 576, 1536, 30, 9, 3, rope_theta=100_000),
    "smollm2-1.7b": _shape(_SMOLLM2, 2048, 8192, 24, 32, 32, rope_theta=130_000),
}


def shortened(shape: str, layers: int | None) -> ModelSpec:
    """Its first layers, at full width. None keeps them all."""
    return SHAPES[shape].with_layers(SHAPES[shape].layers[:layers])
