"""Writes a checkpoint as a GGUF file, by llama.cpp's conventions. It shares no code with the reader."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from safetensors.torch import load_file

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    r"self_attn.(\w)_proj": r"attn_\1",
    "self_attn.": "attn_",
    r"mlp.experts.(\w+)_proj": r"ffn_\1_exps",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "mlp.(gate|router)": "ffn_gate_inp",
}


def write_gguf(folder, path, kind="BF16", *, pre="gpt-2", metadata=None, edit=None, split=0):
    """`kind` is the matrices' ggml type, or a function of their name. `split` is the most tensors in a file.

    `metadata` overrides keys, and None removes one. `edit` changes the dict of FP32 arrays before they are quantised.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    values = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    values |= vocabulary(folder, config["vocab_size"]) | {"tokenizer.ggml.pre": pre} | (metadata or {})
    for key, value in values.items():
        if value is not None:
            unsigned = type(value) is int and value >= 0 and not key.endswith("top_k")
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    tensors = _tensors(folder, config, architecture)
    if edit:
        edit(tensors)
    for name, array in tensors.items():
        matrix = array.ndim > 1 and name.endswith("weight") and "gate_inp" not in name
        chosen = GGMLQuantizationType[(kind(name) if callable(kind) else kind) if matrix else "F32"]
        writer.add_tensor(name, quantise(array, chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantise(array, kind):
    """Only llama.cpp makes K types and the like, so these get random blocks whose values are small."""
    try:
        return gguf.quantize(array, kind)
    except NotImplementedError:
        columns, size = gguf.GGML_QUANT_SIZES[kind]
    drawn = np.random.default_rng(array.size).integers(256, size=(2000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        small = drawn[np.abs(gguf.dequantize(drawn, kind)).max(1) < 0.5]
    picks = np.random.default_rng(int(np.abs(array).sum() * 1000)).integers(len(small), size=array.size // columns)
    return small[picks].reshape(*array.shape[:-1], -1)


def _settings(config):
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    scaled, head_dim = rope.get("rope_type") in ("yarn", "linear"), _head_dim(config)
    experts = config.get("num_local_experts", config.get("num_experts"))
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config["sliding_window"] if config["model_type"] == "gpt_oss" else None,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": rope["rope_type"] if scaled else None,
        "rope.scaling.factor": float(rope["factor"]) if scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings") if scaled else None,
        "expert_count": experts,
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": experts and config.get("moe_intermediate_size", config["intermediate_size"]),
    }


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def vocabulary(folder, size):
    described, own = (json.loads((folder / f"tokenizer{name}.json").read_text()) for name in ("", "_config"))
    added = {token["id"]: token for token in described["added_tokens"]}
    spellings = {index: token for token, index in described["model"]["vocab"].items()}
    spellings |= {index: token["content"] for index, token in added.items()}
    tokens = [spellings.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = [TokenType.NORMAL if index in spellings else TokenType.UNUSED for index in range(len(tokens))]
    for index, token in added.items():
        kinds[index] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.bos_token_id": tokens.index(own["bos_token"]),
        "tokenizer.ggml.eos_token_id": tokens.index(own["eos_token"]),
        "tokenizer.chat_template": own["chat_template"],
    }


def _tensors(folder, config, architecture):
    stored = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors = {}
    for name, tensor in _with_stacked_experts(stored).items():
        if architecture == "llama" and re.search("[qk]_proj", name):
            halves = tensor.view(-1, 2, _head_dim(config) // 2, *tensor.shape[1:])
            tensor = torch.stack([halves[:, 0], halves[:, 1]], 2).view(tensor.shape)
        mlp_norm = "post_attention_norm" if architecture == "gpt-oss" else "ffn_norm"
        for ours, theirs in (NAMES | {"post_attention_layernorm": mlp_norm}).items():
            name = re.sub(ours, theirs, name)
        tensors[name] = tensor.contiguous().numpy()
    if (rope := config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, _head_dim(config), 2) / _head_dim(config))
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smooth = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(0, 1)
        tensors["rope_freqs.weight"] = (1 / ((1 - smooth) / rope["factor"] + smooth)).astype(np.float32)
    return tensors


def _with_stacked_experts(stored):
    tensors = {name: tensor for name, tensor in stored.items() if ".experts." not in name}
    for name in sorted(stored.keys() - tensors.keys()):
        if ".experts.0." in name:
            each = (stored.get(name.replace(".experts.0.", f".experts.{index}.")) for index in range(1000))
            tensors[name.replace(".experts.0.", ".experts.")] = torch.stack([one for one in each if one is not None])
        elif fused := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?", name):  # gpt-oss.
            tensor, parts = stored[name] if fused[3] else stored[name].mT, fused[2].split("_")
            for index, part in enumerate(parts):
                tensors[f"{fused[1]}.{part}_proj.{'bias' if fused[3] else 'weight'}"] = tensor[:, index :: len(parts)]
    return tensors
