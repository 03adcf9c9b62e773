"""config.json -> Outline, for a family that the loader has no reader for. It reads the settings that most share."""

from collections.abc import Mapping
from typing import Any

from ..errors import ModelError
from ..model.config import Config
from ..model.families import FAMILIES
from ..model.families.common import all_but_every
from ..model.spec import Format
from .sizes import Outline

MOST_LAYERS = 256
_NO_LIMIT = 1 << 24
# Other families' words for a setting.
_SYNONYMS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k", "moe_topk", "top_k_experts"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "hidden_act": ("hidden_activation", "activation_function", "activation"),
}
# A setting that starts with one of these describes matrices that an outline would miss.
_UNREAD = (
    *("mamba", "ssm_", "state_size", "linear_attn", "conv_", "hybrid_", "block_configs", "ffn_config", "attn_config"),
    *("o_lora_rank", "hidden_size_per_layer", "interleave_moe", "zero_expert", "attention_types", "block_types"),
    *("attn_output_gate", "per_layer_config", "global_head_dim", "attention_k_eq_v", "num_kv_shared_layers"),
)
# No setting gives these away, but an outline misses transformers' count of their parameters by more than 2%.
_MISFITS = {
    *("afmoe", "axk2", "beam", "cpmant", "ctrl", "dots3_note", "flint", "git", "hrm", "hy_v4", "jetmoe", "kolibri1_1"),
    *("mimo_v2_flash", "minicpm5_moe", "modernbert-decoder", "moshi", "qwen4", "qwen4_moe", "xlnet"),
    *("gemma4", "gemma4_unified", "gemma4_unified_assistant", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
}
# Every so many layers, one has no window. These families' older configs don't say so.
_FULL_EVERY = {"cohere2": 4, "gemma2": 2, "gemma3_text": 6, "vaultgemma": 2}
_DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def read_outline(whole: Config) -> Outline:
    """Of the text model alone, where there are others."""
    text = whole.section("text_config") if whole.get("text_config") else whole
    config = Config(_in_usual_words(text.values), text.source)
    _check_decoder(whole, config)
    hidden, layers = config.integer("hidden_size"), config.integer("num_hidden_layers")
    if layers > MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"at most {MOST_LAYERS}")
    attention, cached = _attention(config, hidden)
    windows = _windows(config, layers)
    recurrent = (layers - len(windows)) * _linear_attention(config, hidden) if len(windows) < layers else 0
    experts = config.integer("num_experts", 0, minimum=0)
    routed = _routed_layers(config, layers) if experts > 1 and config.get("is_moe", True) else 0
    matrices = 3 if _gated(config) else 2
    absent = 4 * hidden if matrices == 2 else config.get("moe_intermediate_size") if routed == layers else None
    wide = config.integer("intermediate_size", absent)
    narrow = config.integer("moe_intermediate_size", wide) if routed else 0
    shared = config.integer("n_shared_experts", 0, minimum=0) * narrow
    shared = config.integer("shared_expert_intermediate_size", shared, minimum=0)
    active = config.integer("num_experts_per_tok") if routed else 0
    if active > experts:
        raise config.wrong("num_experts_per_tok", f"at most the number of experts ({experts})")
    mlps = matrices * ((layers - routed) * wide + routed * shared) + routed * experts
    layer_format, expert_format = stored_formats(whole if whole.get("quantization_config") else config)
    return Outline(
        layers=layers,
        max_positions=config.integer("max_position_embeddings", _NO_LIMIT),
        dense=len(windows) * attention + recurrent + hidden * mlps,
        head=config.integer("vocab_size") * hidden,
        tied=config.flag("tie_word_embeddings", whole.flag("tie_word_embeddings", True)),
        routed_layers=routed,
        experts=experts if routed else 0,
        active_experts=active,
        expert=matrices * hidden * narrow,
        cached=cached,
        windows=windows,
        layer_format=layer_format,
        expert_format=expert_format,
    )


def stored_formats(config: Config) -> tuple[Format | None, Format | None]:
    """Ours of the same width: for the layers' dense matrices, and for the experts."""
    settings = config.section("quantization_config" if config.get("quantization_config") else "quantization")
    if not settings.values:
        return None, None
    method = str(settings.get("quant_algo", settings.get("quant_method"))).lower()
    if method == "mxfp4":
        return None, "mxfp4"
    groups = settings.section("config_groups")
    bits = settings.get("bits", settings.get("w_bit"))
    if groups.values:
        bits = groups.section(next(iter(groups.values))).section("weights").get("num_bits")
    if bits == 4 or settings.get("load_in_4bit") or "fp4" in method:
        return "int4", "int4"
    if bits == 8 or settings.get("load_in_8bit") or "fp8" in method:
        return "fp8", "mxfp4" if "fp4" in (config.get("expert_dtype"), settings.get("expert_dtype")) else "fp8"
    raise ModelError(f"{settings.source}: only 4 and 8 bits can be sized; use the config of the 16-bit release")


def _in_usual_words(values: Mapping[str, Any]) -> dict[str, Any]:
    found = {usual: values[word] for usual, words in _SYNONYMS.items() for word in words if values.get(word)}
    return {**values, **{usual: value for usual, value in found.items() if values.get(usual) is None}}


def _check_decoder(whole: Config, config: Config) -> None:
    classes = whole.get("architectures") or ["ForCausalLM"]
    if not isinstance(classes, list) or not any(str(name).endswith(_DECODERS) for name in classes):
        raise whole.wrong("architectures", "a causal language model, such as LlamaForCausalLM")
    if whole.get("is_encoder_decoder"):
        raise whole.wrong("is_encoder_decoder", "false: only decoders can be sized")
    if {str(each.get("model_type")).removesuffix("_text") for each in (whole, config)} & _MISFITS:
        raise ModelError(f"{whole.source}: this family's layers can't be sized from the usual settings")
    if key := next((key for key in config.values if key.startswith(_UNREAD) and config.get(key)), None):
        raise ModelError(f"{config.source}: {key[:80]} describes layers that can't be sized from the usual settings")


def _attention(config: Config, hidden: int) -> tuple[int, int]:
    """A layer's values in matrices, and in the cache for one position."""
    heads = config.integer("num_attention_heads")
    if config.get("kv_lora_rank"):  # Keys and values are cached as one short vector.
        rank, turned = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim", minimum=0)
        plain, value = config.integer("qk_nope_head_dim"), config.integer("v_head_dim")
        q_rank, q_dim = config.integer("q_lora_rank", 0, minimum=0), heads * (plain + turned)
        queries = q_rank * (hidden + q_dim) or hidden * q_dim
        index_heads, index_dim = (config.integer(f"index_{key}", 0, minimum=0) for key in ("n_heads", "head_dim"))
        queries += index_heads * (index_dim * q_rank + hidden) + index_dim * hidden  # Sparse attention's indexer.
        return queries + hidden * (rank + turned + heads * value) + rank * heads * (plain + value), rank + turned
    head_dim = config.integer("head_dim", hidden // heads)
    one = config.get("multi_query") and not config.get("new_decoder_architecture")
    cached = 2 * head_dim * (1 if one else config.integer("num_key_value_heads", heads))
    return hidden * (2 * heads * head_dim + cached), cached


def _linear_attention(config: Config, hidden: int) -> int:
    """A layer's values: queries and keys, then values, their gate and the output."""
    keys = config.integer("linear_num_key_heads") * config.integer("linear_key_head_dim")
    values = config.integer("linear_num_value_heads") * config.integer("linear_value_head_dim")
    return hidden * (2 * keys + 3 * values)


def _gated(config: Config) -> bool:
    """Configs don't say. A gate goes with SiLU, and in Gemma, BitNet and our own families with any activation."""
    family = str(config.get("model_type"))
    usual = "silu" if config.get("rms_norm_eps") and family != "ergo" else "gelu"  # Llama's descendants, or GPT's.
    activation = str(config.get("hidden_act", usual))
    if family in (*FAMILIES, "bitnet") or "gemma" in family:
        return True
    if activation in ("silu", "swish") or activation.endswith("glu"):
        return True
    if "elu" not in activation:
        raise config.wrong("hidden_act", "silu, or a kind of gelu, relu or glu")
    return False


def _routed_layers(config: Config, layers: int) -> int:
    if isinstance(kinds := config.get("mlp_layer_types"), list):
        return max(0, layers - kinds.count("dense"))
    first, step = config.integer("first_k_dense_replace", 0, minimum=0), config.integer("decoder_sparse_step", 1)
    return max(0, layers - first) // step


def _windows(config: Config, layers: int) -> tuple[int, ...]:
    """Of the layers that have a KV cache."""
    kinds = config.get("layer_types") or _usual_kinds(config, layers)
    if not isinstance(kinds, list) or [str(kind).endswith("attention") for kind in kinds] != [True] * layers:
        raise config.wrong("layer_types", f"{layers} kinds of attention")
    window = config.integer("sliding_window", 0, minimum=0) if _SLIDING in kinds else 0
    return tuple(window if kind == _SLIDING else 0 for kind in kinds if kind != _LINEAR)


def _usual_kinds(config: Config, layers: int) -> list[str]:
    """As in transformers, a window that nothing confines to some layers is in all."""
    if config.get("full_attention_interval") or any(key.startswith("linear_") for key in config.values):
        kind, every = _LINEAR, config.integer("full_attention_interval")
    elif not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return [_FULL] * layers
    elif config.get("use_sliding_window"):
        raise config.wrong("layer_types", "a list that says which layers have the window")
    elif isinstance(pattern := config.get("sliding_window_pattern"), str) and pattern:  # Such as "LLLG".
        return [_SLIDING if pattern[index % len(pattern)] == "L" else _FULL for index in range(layers)]
    else:
        usual = _FULL_EVERY.get(str(config.get("model_type")), layers + 1)
        kind, every = _SLIDING, config.integer("sliding_window_pattern", usual)
    return [kind if each else _FULL for each in all_but_every(every, layers)]
