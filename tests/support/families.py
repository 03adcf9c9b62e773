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


def _published(hidden, intermediate, heads, kv_heads, head_dim, *layer_types, **more):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = dict(zip(names, (hidden, intermediate, heads, kv_heads, head_dim), strict=True))
    kinds = {"layer_types": [f"{kind}_attention" for kind in layer_types]} if layer_types else {}
    # With a tied head, random weights predict the last token again, and every error is lost in that.
    rest = {"vocab_size": 4096, "max_position_embeddings": 131_072, "pad_token_id": None, "tie_word_embeddings": False}
    return sizes | kinds | rest | more


def _rope(kind, theta, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


_PHI4_ROPE = {
    "short_factor": [1.0] * 48,
    "long_factor": [1 + pair for pair in range(48)],
    "partial_rotary_factor": 0.75,
}
_DEVSTRAL_ROPE = {"factor": 16.0, "original_max_position_embeddings": 8192, "llama_4_scaling_beta": 0.1}
_DEEPSEEK_ROPE = {"factor": 32.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA4_31B = {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "final_logit_softcapping": 30.0}
# Two layers of a published model at their full width, one of each kind, with a small vocabulary and at most 64 experts.
PUBLISHED = {
    "smollm3-3b": ("smollm3", _published(2048, 11008, 16, 4, 128, no_rope_layer_interval=2)),
    "phi-4-mini": ("phi3", _published(3072, 8192, 24, 8, 128, **_rope("longrope", 1e4, **_PHI4_ROPE))),
    "devstral-small-2": ("ministral3", _published(5120, 32768, 32, 8, 128, **_rope("yarn", 1e8, **_DEVSTRAL_ROPE))),
    "gemma-3-4b": ("gemma3_text", _published(2560, 10240, 8, 4, 256, "sliding", "full", sliding_window=1024)),
    "gemma-4-31b": (
        "gemma4_text",
        _published(5376, 21504, 32, 16, 256, "sliding", "full", sliding_window=1024, hidden_size_per_layer_input=0)
        | _GEMMA4_31B,
    ),
    "qwen3.5-9b": ("qwen3_5_text", _published(4096, 12288, 16, 4, 256, "linear", "full", **_rope("default", 1e7))),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", _published(2048, 512, 16, 2, 256, "linear", "full", num_experts=64)),
    "qwen3-next-80b-a3b": ("qwen3_next", _published(2048, 5120, 16, 2, 256, "linear", "full", num_experts=64)),
    "glm-4.7-flash": ("glm4_moe_lite", _published(2048, 10240, 20, 20, 64, **_rope("default", 1e6))),
    "deepseek-v3": (
        "deepseek_v3",
        _published(7168, 18432, 128, 128, 64, first_k_dense_replace=1, n_routed_experts=16)
        | _rope("yarn", 1e4, **_DEEPSEEK_ROPE),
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
