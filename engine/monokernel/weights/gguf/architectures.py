"""Each architecture's metadata, as its family's settings. What a file has no key for is as llama.cpp assumes it."""

from collections.abc import Callable
from typing import Any

from ...errors import ModelError
from .header import Header

Values = dict[str, Any]
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_SIGMOID = 2  # As expert_gating_func.
_GEMMA3_27B_LAYERS = 62


class Settings:
    """The keys that begin with the architecture's name."""

    def __init__(self, header: Header) -> None:
        self._metadata, self._prefix, self.tensors = header.metadata, f"{header.architecture}.", header.tensors

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(self._prefix + key, default)

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        return self._metadata.integer(self._prefix + key, default, minimum=minimum)

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest number that gives the stored FP32, as its author wrote it."""
        return float(f"{self._metadata.number(self._prefix + key, default):.7g}")

    def only(self, key: str, value: object, what: str) -> None:
        if self.get(key, value) != value:
            raise self.wrong(key, f"{value}, since {what} is not supported")

    def wrong(self, key: str, wanted: str) -> ModelError:
        return self._metadata.wrong(self._prefix + key, wanted)

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


def _stack(own: Settings, family: str, dense: bool = True) -> Values:
    """Layers that predict further tokens count as blocks, and are left out."""
    return {
        "model_type": family,
        "hidden_size": own.integer("embedding_length"),
        "intermediate_size": own.integer("feed_forward_length") if dense else 1,
        "num_hidden_layers": own.integer("block_count") - own.integer("nextn_predict_layers", 0, minimum=0),
        "num_attention_heads": own.integer("attention.head_count"),
        "max_position_embeddings": own.integer("context_length"),
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in own.tensors,
        "attention_bias": own.has(".attn_output.bias"),
    }


def _decoder(own: Settings, family: str, dense: bool = True) -> Values:
    heads = own.integer("attention.head_count")
    head_dim = own.integer("attention.key_length", own.integer("embedding_length") // heads)
    turned = own.integer("rope.dimension_count", head_dim)
    return _stack(own, family, dense) | {
        "num_key_value_heads": own.integer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "partial_rotary_factor": turned / head_dim,
        "rope_parameters": _rope(own),
    }


def _rope(own: Settings) -> Values:
    base = {"rope_theta": own.number("rope.freq_base", 10_000)}
    if not own.has("rope_factors_long.weight"):
        for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor"):
            own.only(f"rope.scaling.{key}", 1, "another value")
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or not factor:
        return base
    given = {name: value for key, name in _YARN.items() if (value := own.get(f"rope.scaling.{key}"))}
    return base | {"rope_type": kind, "factor": factor} | (given if kind == "yarn" else {})


def _experts(own: Settings, count: str = "num_experts", active: str = "num_experts_per_tok") -> Values:
    width = own.integer("expert_feed_forward_length")
    return {
        count: own.integer("expert_count"),
        active: own.integer("expert_used_count"),
        "moe_intermediate_size": width,
    }


def _llama(own: Settings, family: str = "llama") -> Values:
    """Mistral's files are among these, and have no window."""
    own.only("expert_count", 0, "Mixtral")
    return _decoder(own, family) | {"mlp_bias": own.has(".ffn_down.bias")}


def _mistral3(own: Settings) -> Values:
    values = _llama(own, "ministral3")
    rope = values["rope_parameters"]
    if own.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": own.number("rope.scaling.yarn_log_multiplier")}
    if own.get("attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = own.number("attention.temperature_scale")
    return values


def _phi3(own: Settings) -> Values:
    """LongRoPE's factors are tensors, which are applied once they are read."""
    values: Values = _decoder(own, "phi3") | {"sliding_window": own.get("attention.sliding_window") or None}
    if own.has("rope_factors_long.weight"):
        ones = [1] * (min(own.integer("rope.dimension_count"), values["head_dim"], 1 << 12) // 2)
        scale = own.number("rope.scaling.attn_factor", 1)
        values["rope_parameters"] |= {"rope_type": "longrope", "attention_factor": scale}
        values["rope_parameters"] |= {"short_factor": ones, "long_factor": ones}
        values["original_max_position_embeddings"] = own.integer("rope.scaling.original_context_length")
    return values


def _hybrid(own: Settings, family: str) -> Values:
    heads, routed = own.integer("ssm.time_step_rank"), family != "qwen3_5_text"
    values = _decoder(own, family, dense=not routed) | {
        "full_attention_interval": own.integer("full_attention_interval", 4),
        "linear_num_key_heads": own.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": own.integer("ssm.state_size"),
        "linear_value_head_dim": own.integer("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": own.integer("ssm.conv_kernel"),
    }
    if routed:
        values |= _experts(own) | {"shared_expert_intermediate_size": own.integer("expert_shared_feed_forward_length")}
    return values


def _gpt_oss(own: Settings) -> Values:
    values = _decoder(own, "gpt_oss") | _experts(own)
    values["sliding_window"] = own.integer("attention.sliding_window")
    values["intermediate_size"] = values["moe_intermediate_size"]
    values["rope_parameters"]["truncate"] = False  # As its authors have it.
    return values


def _gemma(own: Settings) -> Values:
    near = {"rope_theta": own.number("rope.freq_base_swa", 10_000)}
    return {
        "rope_parameters": {"sliding_attention": near, "full_attention": _rope(own)},
        "sliding_window": own.integer("attention.sliding_window"),
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _gemma3(own: Settings) -> Values:
    values = _decoder(own, "gemma3_text") | _gemma(own)
    largest = values["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    return values | {
        "sliding_window_pattern": own.integer("attention.sliding_window_pattern", 6),
        "query_pre_attn_scalar": values["hidden_size"] / values["num_attention_heads"]
        if largest
        else values["head_dim"],
    }


def _gemma4(own: Settings) -> Values:
    own.only("embedding_length_per_layer_input", 0, "an embedding for each layer")
    own.only("attention.shared_kv_layers", 0, "a KV cache that layers share")
    values, slides = _stack(own, "gemma4_text") | _gemma(own), own.get("attention.sliding_window_pattern")
    if not isinstance(slides, list) or len(slides) != values["num_hidden_layers"]:
        raise own.wrong("attention.sliding_window_pattern", "a list with an entry for each layer")
    if not isinstance(heads := own.get("attention.head_count_kv"), list):
        heads = [heads] * len(slides)
    widths = [own.integer("attention.key_length_swa" if each else "attention.key_length") for each in slides]
    sizes = ({"head_dim": width, "num_key_value_heads": count} for width, count in zip(widths, heads, strict=False))
    values |= {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "per_layer_config": {str(index): each for index, each in enumerate(sizes)},
        "attention_k_eq_v": f"blk.{len(slides) - 1}.attn_v.weight" not in own.tensors,
        "hidden_size_per_layer_input": 0,
    }
    if own.get("expert_count"):
        values |= _experts(own, active="top_k_experts") | {"enable_moe_block": True}
    return values


def _deepseek2(own: Settings) -> Values:
    """GLM-4.7-Flash's files are among these. Earlier ones have no `_mla` keys, and the usual keys hold those sizes."""
    if own.get("expert_gating_func", _SIGMOID) != _SIGMOID or not own.has(".exp_probs_b.bias"):
        raise own.wrong("expert_gating_func", f"{_SIGMOID}, since DeepSeek-V2's routing is not supported")
    own.only("attention.temperature_scale", 0, "scaling of queries with latent attention")
    key, value = (own.integer(f"attention.{x}_length_mla", own.get(f"attention.{x}_length")) for x in ("key", "value"))
    rope, turned = _rope(own), own.integer("rope.dimension_count")
    if own.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * own.number("rope.scaling.yarn_log_multiplier"))
    return (_stack(own, "deepseek_v3") | _experts(own, "n_routed_experts")) | {
        "rope_parameters": rope,
        "q_lora_rank": own.get("attention.q_lora_rank") or None,
        "kv_lora_rank": own.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": value,
        "first_k_dense_replace": own.integer("leading_dense_block_count", 0, minimum=0),
        "n_shared_experts": own.integer("expert_shared_count", minimum=0),
        "n_group": own.get("expert_group_count") or 1,
        "topk_group": own.get("expert_group_used_count") or 1,
        "routed_scaling_factor": own.number("expert_weights_scale", 1),
        "norm_topk_prob": own.get("expert_weights_norm", False),
    }


ARCHITECTURES: dict[str, Callable[[Settings], Values]] = {
    "deepseek2": _deepseek2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda own: _decoder(own, "qwen2"),
    "qwen3": lambda own: _decoder(own, "qwen3"),
    "qwen35": lambda own: _hybrid(own, "qwen3_5_text"),
    "qwen35moe": lambda own: _hybrid(own, "qwen3_5_moe_text"),
    "qwen3moe": lambda own: _decoder(own, "qwen3_moe") | _experts(own) | {"norm_topk_prob": True},
    "qwen3next": lambda own: _hybrid(own, "qwen3_next"),
    "smollm3": lambda own: _llama(own, "smollm3"),
}
