"""Random checkpoints of any family and size, saved by transformers, and transformers' logits for them."""

import json
import math
from copy import deepcopy
from pathlib import Path

import torch

from .tokenizer import EOS, SIZE, save_tokenizer, toy_tokenizer

TINY = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
# What the families with experts add to TINY. The limit is low enough to clamp often.
ROUTED = {
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "gpt_oss": {
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "sliding_window": 20,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131_072,
    },
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"depth": 1, "num_heads": 2, "head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 16}
# Means and deviations. A delta net's heads remember for some ten to some hundred tokens.
_SPREADS = {"sinks": (1.0, 1.0), "dt_bias": (-4.0, 1.0), "A_log": (0.0, 0.5)}


def save_checkpoint(
    folder,
    family="llama",
    *,
    dtype=torch.bfloat16,
    seed=0,
    shard_size="50GB",
    tokens=None,
    device="cpu",
    fused=False,
    wrapper=None,
    **config,
):
    """`config` overrides TINY and ROUTED. The tokenizer has `tokens` ids: by default, one per row.

    Norm weights and biases are random too, so that skipping or swapping one shows in the logits.
    With `fused`, Qwen's experts are saved as transformers holds them, in two tensors a layer.
    `wrapper` names a vision model to put the decoder in.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    settings = deepcopy(TINY | ROUTED.get(family, {}) | config)
    settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    config, kind = transformers.AutoConfig.for_model(family, **settings), transformers.AutoModelForCausalLM
    if wrapper:
        parts = {"text_config": config.to_dict(), "vision_config": dict(_VISION)}
        config = transformers.AutoConfig.for_model(wrapper, **parts, tie_word_embeddings=config.tie_word_embeddings)
        kind = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = kind.from_config(config, dtype=dtype)
    model.to_empty(device=device).tie_weights()
    generator = torch.Generator(device).manual_seed(seed)
    saved = model.state_dict()
    for name, parameter in (*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in saved)):
        if spread := next((spread for ending, spread in _SPREADS.items() if name.endswith(ending)), None):
            mean, deviation = spread
        elif family == "gemma4_text" and name.endswith("q_norm.weight"):  # Nothing else scales its scores.
            mean, deviation = len(parameter) ** -0.5, 0.02
        elif parameter.ndim == 3:  # Experts. gpt-oss has their inputs before their outputs.
            mean, deviation = 0.0, parameter.shape[1 if family == "gpt_oss" else 2] ** -0.5
        elif parameter.ndim == 2 and not name.endswith("bias"):
            mean, deviation = 0.0, parameter.shape[1] ** -0.5
        else:
            mean, deviation = (0.0 if name.endswith("bias") else 1.0), 0.2
        parameter.data.normal_(mean, deviation, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return save_tokenizer(folder, toy_tokenizer(tokens or max(SIZE, settings["vocab_size"])))


def store_as_mxfp4(folder, seed=0):
    """Gives a gpt-oss checkpoint of one file new, random experts, in the layout in which they are published."""
    from safetensors.torch import load_file, save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: tensor.clone() for name, tensor in tensors.items() if tensor.ndim < 3}
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        count, columns, rows = tensors.pop(name).shape
        size, low = (count, rows, columns // 32), 125 - round(math.log2(columns) / 2)
        tensors[f"{name}_blocks"] = torch.randint(256, (*size, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(low, low + 2, size, generator=generator, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "config.json", remove=["dtype"], quantization_config=MXFP4)
    return folder


def reference_logits(folder, ids, dtype=torch.float32, device="cpu"):
    """transformers' teacher-forced logits, [position, vocab], in FP32 on the CPU."""
    return _reference(folder, ids, dtype, device)[0].logits[0].float().cpu()


def reference_margins(folder, ids, dtype=torch.float32, device="cpu"):
    """For each position, the least lead of a chosen expert's score over one passed by, in any of transformers' layers.

    Where rounding errors reach it, another expert is as right an answer, and the logits need not agree.
    """
    output, config = _reference(folder, ids, dtype, device, output_router_logits=True)
    best = torch.stack(output.router_logits).float().topk(config.num_experts_per_tok + 1).values
    return (best[..., -2] - best[..., -1]).amin(0).cpu()


def _reference(folder, ids, dtype, device, **options):
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        model = _expand_mxfp4(folder, config, dtype, device).to(device)
    else:
        wrapped = hasattr(config, "text_config")
        kind = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(folder, dtype=dtype).to(device)
    for layer in model.model.layers if config.model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = config.swiglu_limit  # transformers 5.17 always takes 7.
    with torch.inference_mode():
        return model(torch.tensor([list(ids)], device=device), **options), config


def _expand_mxfp4(folder, config, dtype, device):
    """With transformers' own dequantiser, which `from_pretrained` reaches only if accelerate is installed."""
    import transformers
    from safetensors.torch import load_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(Path(folder) / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = (tensors.pop(f"{name}_{part}").to(device) for part in ("blocks", "scales"))
        tensors[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    del config.quantization_config
    return transformers.GptOssForCausalLM.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)


def load_weights(folder):
    from monokernel.weights.hub import Source
    from monokernel.weights.quantised_checkpoint import open_checkpoint

    return open_checkpoint(Source(Path(folder)))


def all_tensors(weights, dtype=torch.float32, device="cpu"):
    layers, place = weights.spec.layers, (torch.device(device), dtype)
    experts = [(index, each) for index, layer in enumerate(layers) if layer.experts for each in range(layer.ffn.count)]
    return [
        [read(*place) for read in (weights.embedding, weights.final_norm, weights.head)],
        [vars(weights.layer(index, *place)) for index in range(len(layers))],
        [weights.expert(*expert, *place) for expert in experts],
    ]


def edit_json(path, *, remove=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in remove}))
