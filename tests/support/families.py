"""A tiny config of each family beyond the plain decoders, with every part that the family can have."""

from .checkpoints import TINY, save_checkpoint

_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_SHARED = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED |= {"shared_expert_intermediate_size": 96}
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 3.0,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
_LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
_LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}

CASES = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 30}),
    "phi3": ("phi3", {"sliding_window": 40}),
    "phi3-longrope": ("phi3", {"original_max_position_embeddings": 128, "rope_parameters": _LONGROPE}),
    "ministral3": ("ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4 | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "qwen3_5": ("qwen3_5_text", _HYBRID | {"attention_bias": True, "rope_parameters": _YARN}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _SHARED),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
}


def config_of(case, **changes):
    """As config.json would hold it."""
    family, settings = CASES[case]
    return {"model_type": family, **TINY, "pad_token_id": None, "dtype": "bfloat16", **settings, **changes}


def save_case(folder, case, **options):
    """`options` are `save_checkpoint`'s."""
    family, settings = CASES[case]
    return save_checkpoint(folder, family, **{"pad_token_id": None, **settings, **options})


def spec_of(case, **changes):
    from monokernel.model.config import Config
    from monokernel.model.families import read_spec

    return read_spec(Config(config_of(case, **changes)))
