"""A checkpoint's settings and tensors, by llama.cpp's conventions. It shares no code with the reader."""

import math
import re

import torch
from safetensors.torch import load_file

ARCHITECTURES = {
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe_lite": "deepseek2",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mistral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
NAMES = {  # Each applies in turn.
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    r"pre_feedforward_layernorm\.": "ffn_norm.",
    "feedforward_layernorm": "ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "_proj_with_mqa": "_mqa",
    "_a_layernorm": "_a_norm",
    r"self_attn.(\w+)_proj": r"attn_\1",
    "self_attn.": "attn_",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    r"in_proj_a\.": "alpha.",
    r"in_proj_b\.": "beta.",
    "in_proj_ba": "ba",
    "A_log": "a",
    "dt_bias": "dt.bias",
    "out_proj": "out",
    "linear_attn.": "ssm_",
    r"mlp.shared_experts?\.(\w+)_proj": r"ffn_\1_shexp",
    r"(mlp\.)?experts.(\w+)_proj": r"ffn_\2_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.gate_up_proj": "ffn_up",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "router.per_expert_scale": "ffn_down_exps.scale",
    r"mlp.(gate|router)|router(\.proj)?": "ffn_gate_inp",
}


def convert_settings(config):
    rope, family, head_dim = _rope(config), config["model_type"], _head_dim(config)
    scaled = rope.get("rope_type") in ("yarn", "linear")
    given = (
        config | (rope if scaled else {"rope_theta": rope["rope_theta"]}) | {"rope_theta": float(rope["rope_theta"])}
    )
    values = {theirs: given[ours] for ours, theirs in KEYS.items() if given.get(ours) is not None}
    turned = int(head_dim * rope.get("partial_rotary_factor", 1))
    values |= {"attention.key_length": head_dim, "attention.value_length": head_dim, "rope.dimension_count": turned}
    values["rope.scaling.type"] = rope["rope_type"] if scaled else None
    if family == "gpt_oss":
        values["expert_feed_forward_length"] = config["intermediate_size"]
    if rope.get("rope_type") == "longrope":
        trained = config["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / trained
        values["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch) / math.log(trained))
    if "linear_num_value_heads" in config:
        values["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        values["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
        values["rope.dimension_sections"] = [turned // 2 - 2, 1, 1, 0]
    if family == "gemma3_text":
        values["attention.sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
    if family == "gemma4_text":
        layers = [config | config["per_layer_config"].get(str(i), {}) for i in range(config["num_hidden_layers"])]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            values |= {key: layers[-1]["head_dim"], f"{key}_swa": head_dim}
        values["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
        values["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
        values["embedding_length_per_layer_input"] = 0
    if rank := config.get("kv_lora_rank"):
        turned = config["qk_rope_head_dim"]
        values |= {
            "attention.head_count_kv": 1,
            "attention.key_length": rank + turned,
            "attention.value_length": rank,
            "attention.key_length_mla": config["qk_nope_head_dim"] + turned,
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": turned,
            "leading_dense_block_count": config.get("first_k_dense_replace", 1),
            "expert_gating_func": 2,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"] if scaled else None,
        }
    return values


def convert_tensors(folder, config):
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    stored = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    after = "post_attention_norm" if re.match("gpt-oss|gemma|qwen35|qwen3next", architecture) else "ffn_norm"
    tensors = {}
    for name, tensor in _with_stacked_experts(stored, architecture).items():
        for key, converted in _converted(name, tensor, config, architecture).items():
            for ours, theirs in (NAMES | {"post_attention_layernorm": after}).items():
                key = re.sub(ours, theirs, key)
            tensors[key] = converted
    return {name: tensor.contiguous().numpy() for name, tensor in (tensors | _rope_tensors(config)).items()}


def _rope(config):
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    return rope.get("full_attention", rope)


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _with_stacked_experts(stored, architecture):
    tensors = {name: tensor for name, tensor in stored.items() if ".experts." not in name}
    for name in sorted(stored.keys() - tensors.keys()):
        if ".experts.0." in name:
            each = (stored.get(name.replace(".experts.0.", f".experts.{index}.")) for index in range(1000))
            tensors[name.replace(".experts.0.", ".experts.")] = torch.stack([one for one in each if one is not None])
        elif architecture == "gemma4":
            tensors[f"{name}.weight"] = stored[name]
        elif fused := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?", name):  # gpt-oss.
            tensor, parts = stored[name] if fused[3] else stored[name].mT, fused[2].split("_")
            for index, part in enumerate(parts):
                tensors[f"{fused[1]}.{part}_proj.{'bias' if fused[3] else 'weight'}"] = tensor[:, index :: len(parts)]
    return tensors


def _converted(name, tensor, config, architecture):
    if "linear_attn" in name:
        return _of_delta_net(name, tensor, config, tiled=architecture != "qwen3next")
    if "kv_b_proj" in name:
        heads, plain = tensor.view(config["num_attention_heads"], -1, tensor.shape[1]), config["qk_nope_head_dim"]
        return {name.replace("kv_b", "k_b"): heads[:, :plain].mT, name.replace("kv_b", "v_b"): heads[:, plain:]}
    if architecture in ("llama", "mistral3", "smollm3") and re.search("[qk]_proj", name):
        halves = tensor.view(-1, 2, _head_dim(config) // 2, *tensor.shape[1:])
        tensor = torch.stack([halves[:, 0], halves[:, 1]], 2).view(tensor.shape)
    if re.match("gemma3|qwen35|qwen3next", architecture) and name.endswith("norm.weight"):
        tensor = tensor + 1
    return {name: tensor[0] if "shared_expert_gate" in name else tensor}


def _of_delta_net(name, tensor, config, tiled):
    key_heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    served = config["linear_num_value_heads"] // key_heads
    tensor = -tensor.exp() if "A_log" in name else tensor.squeeze()
    if "qkvz" in name:
        sizes = [key_dim] * 2 + [served * config["linear_value_head_dim"]] * 2
        *qkv, z = (part.flatten(0, 1) for part in tensor.view(key_heads, sum(sizes), -1).split(sizes, 1))
        return {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
    if not tiled or "norm" in name:
        return {name: tensor}
    axis, first = int("out_proj" in name), 2 * key_heads * key_dim * bool(re.search("qkv|conv", name))
    kept, values = tensor.tensor_split([first], axis)
    heads = values.chunk(key_heads * served, axis)
    return {name: torch.cat([kept, *(head for start in range(served) for head in heads[start::served])], axis)}


def _rope_tensors(config):
    match (rope := _rope(config)).get("rope_type"):
        case "llama3":
            wavelengths = (
                2 * math.pi * rope["rope_theta"] ** (torch.arange(0, _head_dim(config), 2) / _head_dim(config))
            )
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            smooth = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(0, 1)
            return {"rope_freqs.weight": 1 / ((1 - smooth) / rope["factor"] + smooth)}
        case "longrope":
            return {
                f"rope_factors_{which}.weight": torch.tensor(rope[f"{which}_factor"]) for which in ("long", "short")
            }
        case "proportional":
            pairs = convert_settings(config)["rope.dimension_count"] // 2
            return {
                "rope_freqs.weight": torch.where(torch.arange(pairs) < pairs * rope["partial_rotary_factor"], 1, 1e30)
            }
    return {}
