"""DeepSeek-V3 and GLM-4.7-Flash, which share its architecture."""

from dataclasses import replace

from ..config import Config
from ..mixers import LatentAttention
from ..rope import read_rope, rope_kind, rope_settings, yarn_magnitude
from ..spec import Experts, ModelSpec, SigmoidRouting
from ..tensor_names import MtpNames
from .common import count_layers, read_experts, read_layer_types, read_stack, with_names, with_sizes

_DEEPSEEK_V3 = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_GLM4_MOE_LITE = {
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}


def deepseek_v3(config: Config) -> ModelSpec:
    config = with_sizes(config, 7168, 18_432, 61, 128, 129_280, **_DEEPSEEK_V3)
    dense = config.integer("first_k_dense_replace", 3, minimum=0)
    return _latent(config, [index >= dense for index in range(count_layers(config))], experts=256)


def glm4_moe_lite(config: Config) -> ModelSpec:
    config = with_sizes(config, 2048, 10_240, 47, 20, 154_880, **_GLM4_MOE_LITE)
    dense = config.integer("first_k_dense_replace", 1, minimum=0)
    usual = [index >= dense for index in range(count_layers(config))]
    return _latent(config, read_layer_types(config, "sparse", usual, "mlp_layer_types", "dense"), experts=64)


def _latent(config: Config, routed: list[bool], experts: int) -> ModelSpec:
    spec, ffn = read_stack(config, *_attention(config)), _experts(config, experts)
    spec = spec.with_ffns(ffn if each else layer.ffn for layer, each in zip(spec.layers, routed, strict=True))
    mtp = f"{spec.names.layers}.{len(routed)}"
    return with_names(
        spec,
        mtp=MtpNames(mtp, *(f"{mtp}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))),
        q_norm="self_attn.q_a_layernorm",
        k_norm="self_attn.kv_a_layernorm",
        shared="mlp.shared_experts",
        interleaved_rope=config.flag("rope_interleave", True),
    )


def _attention(config: Config) -> tuple[LatentAttention, int]:
    config.only("attention_bias", False)
    config.only("num_key_value_heads", heads := config.integer("num_attention_heads"))
    plain = config.integer("qk_nope_head_dim", like="head_dim")
    if (turned := config.integer("qk_rope_head_dim", 64, like="head_dim")) % 2:
        raise config.wrong("qk_rope_head_dim", "even")
    (rope, positions), settings = (
        read_rope(config, turned, config.integer("max_position_embeddings")),
        rope_settings(config),
    )
    stretched = rope_kind(settings) != "default" and settings.get("mscale_all_dim")
    mixer = LatentAttention(
        heads=heads,
        q_rank=0 if config.get("q_lora_rank") is None else config.integer("q_lora_rank", like="hidden_size"),
        kv_rank=config.integer("kv_lora_rank", 512, like="hidden_size"),
        plain_dim=plain,
        rope_dim=turned,
        value_dim=config.integer("v_head_dim", like="head_dim"),
        rope=rope,
        score_scale=(plain + turned) ** -0.5 * (yarn_magnitude(settings, "mscale_all_dim") ** 2 if stretched else 1),
        latent_eps=1e-6,  # As in transformers, whatever rms_norm_eps says.
    )
    return mixer, positions


def _experts(config: Config, count: int) -> Experts:
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")
    config.only("moe_layer_freq", 1)
    width = config.integer("moe_intermediate_size")
    experts = read_experts(config, None, width, count, ("n_routed_experts", "num_experts_per_tok"))
    groups, active_groups = config.integer("n_group", 1), config.integer("topk_group", 1)
    if experts.count % groups or experts.count < 2 * groups:
        raise config.wrong("n_group", f"a divisor of the {experts.count} experts that leaves two or more in a group")
    if active_groups > groups or active_groups * (experts.count // groups) < experts.active:
        raise config.wrong("topk_group", f"at most n_group, and enough groups to hold {experts.active} experts")
    return replace(
        experts,
        renormalise=config.flag("norm_topk_prob", True),
        sigmoid=SigmoidRouting(config.number("routed_scaling_factor", maximum=1e6), groups, active_groups),
        shared=width * config.integer("n_shared_experts", 1, minimum=0, like="num_experts"),
    )
