"""A learned drafter's architecture, which is EAGLE-3's, or that of a model's own multi-token prediction (MTP) layer.

Its position p takes a state and the token at p + 1, and scores the token at p + 2. The state is `fc` of the target's
hidden states at p where the target has seen p, and otherwise the drafter's own output at p - 1.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

from ..errors import ModelError
from .config import Config
from .families import read_spec
from .families.common import read_window, read_windows
from .spec import LayerSpec, ModelSpec, Shapes

ROPE_THETA = 10_000  # Of the drafters that we train.
_MTP_VOCAB = 32_768  # The whole head would cost a draft more than its layer does.
_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class DrafterSpec:
    hidden: int
    target_hidden: int  # It differs from `hidden` only in a drafter with its own embedding.
    layer: LayerSpec  # But for MTP, dense attention without sinks. Its `rms_eps` is that of every norm.
    vocab: int  # Rows of the head.
    taps: tuple[int, ...]  # The target's layers whose outputs `fc` reads, ascending. The last is before the final norm.
    tap_norm: Literal["each", "joint"] | None = None  # An RMSNorm before `fc`: of each tap, or of all as one vector.
    norm_before_residual: bool = False  # The residual starts as the normed state, not as the state.
    feed_normed: bool = False  # The next state is the output after the final norm, not before it.
    head_norm: bool = True  # The head reads the output after the final norm, not before it.
    # The state is the one tap after `tap_norm`. `fc` makes the residual from the normed embedding and then the normed
    # state, and the layer is an ordinary one.
    mtp: bool = False

    def matrices(self) -> Shapes:
        """In the order of use. EAGLE-3's `fc` is read once a decode step, and the others once a draft."""
        if self.mtp:
            own = self.layer.matrices(self.hidden)
            return {"fc": (self.hidden, 2 * self.hidden), **own, "head": (self.vocab, self.hidden)}
        own = self.layer.matrices(self.hidden) | {"qkv": (self.layer.attention.qkv_dim, 2 * self.hidden)}
        return {"fc": (self.hidden, len(self.taps) * self.target_hidden), **own, "head": (self.vocab, self.hidden)}

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.matrices().values()))


def mtp_spec(target: ModelSpec) -> DrafterSpec | None:
    """In a family that has one, it is like the model's last attention layer, with experts if the model has any."""
    layer = next((layer for layer in reversed(target.layers) if layer.rope), None)
    if not (target.names.mtp and layer):
        return None
    layer = replace(layer, ffn=replace(target.experts, format=None)) if target.experts else layer
    vocab, taps = min(target.vocab, _MTP_VOCAB), (len(target.layers) - 1,)
    return DrafterSpec(target.hidden, target.hidden, layer, vocab, taps, "each", feed_normed=True, mtp=True)


def read_drafter_spec(config: Config, target: ModelSpec) -> DrafterSpec:
    """From a config in SpecForge's layout, which is flat, or in that of speculators, which nests the layer's."""
    nested = config.get("speculators_model_type") is not None
    if nested and config.get("speculators_model_type") != "eagle3":
        raise config.wrong("speculators_model_type", "eagle3, the only kind of drafter supported")
    if not nested and config.get("draft_vocab_size") is None and "Eagle3" not in str(config.get("architectures")):
        raise ModelError(f"{config.source} does not describe an EAGLE-3 drafter, the only kind supported")
    inner = config.section("transformer_layer_config") if nested else config
    if inner.get("model_type") not in ("llama", "qwen3"):
        raise inner.wrong("model_type", "llama or qwen3 in a drafter")
    if inner.get("num_hidden_layers") != 1:
        raise inner.wrong("num_hidden_layers", "1 in a drafter")
    alone = read_spec(inner).with_windows(read_windows(inner, 1, read_window(inner), range(0)))
    target_hidden = config.integer("target_hidden_size", alone.hidden)
    if (target_hidden, alone.vocab) != (target.hidden, target.vocab):
        raise ModelError(
            f"{config.source} is for another model, with a hidden size of {target_hidden:,} and {alone.vocab:,} "
            f"tokens; this one has {target.hidden:,} and {target.vocab:,}"
        )
    each, joint = config.flag("fc_norm"), config.section("eagle_config").flag("norm_before_fc")
    joint = joint or config.flag("norm_before_fc")
    if each and joint:
        raise config.wrong("fc_norm", "false where norm_before_fc is true")
    return DrafterSpec(
        hidden=alone.hidden,
        target_hidden=target_hidden,
        layer=alone.layers[0],
        vocab=config.integer("draft_vocab_size", alone.vocab),
        taps=_read_taps(config, len(target.layers)),
        tap_norm="each" if each else "joint" if joint else None,
        norm_before_residual=config.flag("norm_before_residual"),
        # The two libraries give one key two meanings.
        feed_normed=nested and config.flag("norm_output"),
        head_norm=nested or config.flag("norm_output", True),
    )


def _read_taps(config: Config, layers: int) -> tuple[int, ...]:
    """At the top level, a number names a layer's input. In `eagle_config` it names its output."""
    holder, shift = (config, 1) if config.get(_TAPS) else (config.section("eagle_config"), 0)
    given = holder.get(_TAPS, sorted([1, layers // 2 - 1, layers - 4]))
    allowed = range(shift, layers + shift)
    fit = isinstance(given, list) and given and all(type(tap) is int and tap in allowed for tap in given)
    if not fit or given != sorted(set(given)):
        raise holder.wrong(_TAPS, f"ascending numbers from {allowed[0]} to {allowed[-1]}, for this model's layers")
    return tuple(tap - shift for tap in given)


def drafter_config(spec: DrafterSpec, target: ModelSpec) -> dict[str, Any]:
    """For a drafter that we trained: SpecForge's keys, and those that vLLM reads beside them."""
    mixer = spec.layer.attention
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": spec.hidden,
        "intermediate_size": spec.layer.ffn.intermediate,
        "hidden_act": "silu",
        "num_hidden_layers": 1,
        "num_attention_heads": mixer.heads,
        "num_key_value_heads": mixer.kv_heads,
        "head_dim": mixer.head_dim,
        "layer_types": ["sliding_attention"],
        "sliding_window": mixer.window,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": target.max_positions,
        "rms_norm_eps": spec.layer.rms_eps,
        "tie_word_embeddings": False,
        "vocab_size": target.vocab,
        "draft_vocab_size": spec.vocab,
        "norm_before_residual": spec.norm_before_residual,
        _TAPS: [tap + 1 for tap in spec.taps],
        "num_aux_hidden_states": len(spec.taps),
        "eagle_config": {_TAPS: list(spec.taps)},
    }
