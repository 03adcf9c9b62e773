"""What a family's checkpoints call their tensors. The defaults are Llama's."""

from dataclasses import dataclass

# Those that every family which has them names alike.
_TENSORS = {
    "sinks": "self_attn.sinks",
    "attention_out_norm": "post_attention_layernorm.weight",
    "mlp_out_norm": "post_feedforward_layernorm.weight",
    "residual_scale": "layer_scalar",
    "conv": "linear_attn.conv1d.weight",
    "decay_rate": "linear_attn.A_log",
    "step_bias": "linear_attn.dt_bias",
    "head_norm": "linear_attn.norm.weight",
    "router_bias": "{router}.bias",
    "choice_bias": "{router}.e_score_correction_bias",
    "shared_gate": "mlp.shared_expert_gate.weight",
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2.weight",
    "experts_out_norm": "post_feedforward_layernorm_2.weight",
    "shared_out_norm": "post_feedforward_layernorm_1.weight",
}


@dataclass(frozen=True)
class MtpNames:
    """The modules of a multi-token prediction layer."""

    layer: str
    fc: str
    embedding_norm: str
    state_norm: str
    final_norm: str


@dataclass(frozen=True)
class TensorNames:
    """Modules, to which a checkpoint adds `.weight`, `.bias` or a quantiser's suffixes."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    mtp: MtpNames | None = None

    # Within a layer. Where a tuple has one name for several parts, that tensor holds them one after another.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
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
    interleaved_rope: bool = False  # RoPE pairs neighbouring channels.
    grouped_delta_net: bool = False  # Its input projections are two tensors, ordered by key head.

    def in_layer(self, index: int, module: str) -> str:
        return f"{self.layers}.{index}.{module}"

    def vector(self, field: str) -> str:
        """The tensor, within a layer, for one of `LayerSpec.vectors` that is stored by itself."""
        return _TENSORS[field].format(router=self.router) if field in _TENSORS else f"{getattr(self, field)}.weight"


LLAMA_NAMES = TensorNames()
