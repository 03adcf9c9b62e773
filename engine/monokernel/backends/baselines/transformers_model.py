"""Puts any `Weights` into one of transformers' own models."""

from typing import Any

import torch
from torch import Tensor, nn

from ...errors import BackendError
from ...model.features import features
from ...model.spec import ModelSpec
from ...options import Progress
from ...weights.base import Layer, Weights


def build_model(weights: Weights, device: torch.device, dtype: torch.dtype, progress: Progress | None) -> Any:
    spec = weights.spec
    if spec.kv_format:
        raise BackendError("The transformers backend has no FP8 cache; leave out --kv, or use --backend pytorch")
    if missing := features(spec):
        raise BackendError(
            f"The transformers backend runs a model with {missing[0]} only from unquantised safetensors files"
        )
    with torch.device("meta"):
        model = _empty_model(spec)
    body = model.model
    _fill(body.embed_tokens, weights.embedding(device, dtype))
    _fill(model.lm_head, body.embed_tokens.weight if spec.tied else weights.head(device, dtype))
    _fill(body.norm, weights.final_norm(device, dtype))
    body.rotary_emb.inv_freq = body.rotary_emb.original_inv_freq = torch.tensor(
        spec.attention.rope.frequencies, device=device
    )
    body.rotary_emb.attention_scaling = spec.attention.rope.scale
    for index, block in enumerate(body.layers):
        layer = weights.layer(index, device, dtype)
        _fill_attention(block, layer, spec)
        _fill(block.post_attention_layernorm, layer.mlp_norm)
        if spec.layers[index].experts:
            _fill_experts(block.mlp, layer, weights, index)
        else:
            halves = [block.mlp.gate_proj, block.mlp.up_proj]
            _fill_parts(halves, [len(layer.gate_up) // 2] * 2, layer.gate_up, layer.gate_up_bias)
            _fill(block.mlp.down_proj, layer.down, layer.down_bias)
        if progress:
            progress("Loading weights", index + 1, len(spec.layers))
    return model.eval()


def _empty_model(spec: ModelSpec) -> Any:
    """transformers repeats one decoder for each family. These four copies, given the right biases, cover ours."""
    import transformers

    settings: dict[str, Any] = {
        "hidden_size": spec.hidden,
        "intermediate_size": min(spec.kinds, key=lambda kind: kind.experts is not None).ffn.intermediate,
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": spec.attention.heads,
        "num_key_value_heads": spec.attention.kv_heads,
        "head_dim": spec.attention.head_dim,
        "vocab_size": spec.vocab,
        "max_position_embeddings": spec.max_positions,
        "rms_norm_eps": spec.rms_eps,
        "use_sliding_window": any(spec.windows),
        "sliding_window": max(spec.windows) or None,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in spec.windows],
    }
    kind: Any = transformers.Qwen3ForCausalLM if spec.attention.qk_norm else transformers.Qwen2ForCausalLM
    if experts := spec.experts:
        settings |= {"num_local_experts": experts.count, "num_experts_per_tok": experts.active}
        if experts.gate_limit:
            kind = transformers.GptOssForCausalLM
            settings |= {
                "sliding_window": max(spec.windows) or spec.max_positions,  # It makes that mask even if unused.
                "rope_parameters": {"rope_type": "default"},
            }
        else:
            kind = transformers.Qwen3MoeForCausalLM
            settings |= {
                "moe_intermediate_size": experts.intermediate,
                "norm_topk_prob": experts.renormalise,
                "mlp_only_layers": [index for index, layer in enumerate(spec.layers) if not layer.experts],
            }
    return kind(kind.config_class(**settings))


def _fill_attention(block: Any, layer: Layer, spec: ModelSpec) -> None:
    attention, kv_dim = block.self_attn, spec.attention.kv_dim
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    _fill(block.input_layernorm, layer.attention_norm)
    _fill_parts(qkv, [spec.attention.q_dim, kv_dim, kv_dim], layer.qkv, layer.qkv_bias)
    _fill(attention.o_proj, layer.out, layer.out_bias)
    if layer.q_norm is not None and layer.k_norm is not None:
        _fill(attention.q_norm, layer.q_norm)
        _fill(attention.k_norm, layer.k_norm)
    if layer.sinks is not None:
        _set(attention, sinks=layer.sinks)


def _fill_experts(mlp: Any, layer: Layer, weights: Weights, index: int) -> None:
    """Clamped experts have their inputs before their outputs, and gates and ups in turn."""
    limit = weights.spec.layers[index].ffn.gate_limit
    clamped, experts, like = limit is not None, mlp.experts, layer.out
    _set(mlp.router if clamped else mlp.gate, weight=layer.router, bias=layer.router_bias)
    gate_up, down = like.new_empty(experts.gate_up_proj.shape), like.new_empty(experts.down_proj.shape)
    for each in range(len(down)):
        expert = weights.expert(index, each, like.device, like.dtype)
        gate_up[each] = _alternate(expert["gate_up"].T) if clamped else expert["gate_up"]
        down[each] = expert["down"].T if clamped else expert["down"]
    _set(experts, gate_up_proj=gate_up, down_proj=down)
    if clamped:
        experts.limit = limit  # Older releases don't read it from the config.
    if layer.gate_up_bias is not None:
        _set(experts, gate_up_proj_bias=_alternate(layer.gate_up_bias), down_proj_bias=layer.down_bias)


def _alternate(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2, -1), -1).flatten(-2)


def _fill_parts(modules: list[nn.Module], rows: list[int], weight: Tensor, bias: Tensor | None) -> None:
    biases = [None] * len(rows) if bias is None else torch.split(bias, rows)
    for part in zip(modules, torch.split(weight, rows), biases, strict=True):
        _fill(*part)


def _fill(module: nn.Module, weight: Tensor, bias: Tensor | None = None) -> None:
    _set(module, weight=weight, bias=bias)


def _set(module: nn.Module, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        module.register_parameter(name, None if tensor is None else nn.Parameter(tensor, requires_grad=False))
