"""What a family's checkpoints call their tensors. The defaults are Llama's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorNames:
    """Modules, to which a checkpoint adds `.weight`, `.bias` or a quantiser's suffixes."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    unused: tuple[str, ...] = ()  # Prefixes of tensors that the forward pass does not read.

    # Within a layer. Where a tuple has one name for several parts, that tensor holds them one after another.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    sinks: str = "self_attn.sinks"  # A tensor, with no suffix.
    attention_out_norm: str = "post_attention_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    mlp_out_norm: str = "post_feedforward_layernorm"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    shared: str = "mlp.shared_expert"

    # Within an MLP or an expert.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    # One tensor holds a matrix of all experts, inputs before outputs, with gate and up rows in turn.
    interleaved_experts: bool = False
    zero_centred_norms: bool = False  # A norm's weights are stored less 1.
    rotary_dim: int = 0  # RoPE turns only this many of a head's first channels, and pairs them among themselves.
    interleaved_rope: bool = False  # Latent attention's RoPE pairs neighbouring channels.
    grouped_delta_net: bool = False  # Its input projections are two tensors, ordered by key head.

    def in_layer(self, index: int, module: str) -> str:
        return f"{self.layers}.{index}.{module}"


LLAMA_NAMES = TensorNames()
