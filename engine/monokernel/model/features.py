"""What a model has beyond the plainest decoder. The baselines and the CPU's verifier run only some of it."""

from collections.abc import Iterator
from enum import StrEnum

from .mixers import Attention, DeltaNet, LatentAttention
from .spec import Experts, LayerSpec, ModelSpec


class Feature(StrEnum):
    DELTA_NET = "gated delta-net layers"
    LATENT_ATTENTION = "latent attention"
    HEADS_BY_LAYER = "heads that differ by layer"
    ROPE_BY_LAYER = "RoPE that differs by layer"
    LONG_ROPE = "LongRoPE"
    QUERY_GROWTH = "queries that grow with their position"
    SCORE_SCALE = "a scale of the attention scores"
    ATTENTION_GATE = "an attention output gate"
    VALUE_NORM = "a norm of the values"
    VALUES_FROM_KEYS = "values made from the keys"
    FP32_NORMS = "norm weights in FP32"
    OUTPUT_NORMS = "norms after each stage"
    RESIDUAL_SCALE = "a scale of the residual"
    EMBEDDING_SCALE = "a scale of the embedding"
    SOFTCAP = "soft-capped logits"
    GELU = "GeGLU"
    SHARED_EXPERT = "a shared expert"
    SHARED_GATE = "a gate on the shared expert"
    SIGMOID_ROUTING = "sigmoid routing"
    GROUPED_ROUTING = "grouped routing"
    EXPERTS_APART = "experts with norms of their own"
    LANES = "lanes with delayed communication"


def features(spec: ModelSpec) -> list[Feature]:
    attentions = [kind.mixer for kind in spec.kinds if isinstance(kind.mixer, Attention)]
    whole = {
        Feature.HEADS_BY_LAYER: len({(each.heads, each.kv_heads, each.head_dim) for each in attentions}) > 1,
        Feature.ROPE_BY_LAYER: len(spec.ropes) > 1,
        Feature.LONG_ROPE: any(rope.long_frequencies for rope in spec.ropes),
        Feature.QUERY_GROWTH: any(rope.query_growth for rope in spec.ropes),
        Feature.FP32_NORMS: spec.fp32_norms,
        Feature.EMBEDDING_SCALE: spec.embedding_scale != 1,
        Feature.SOFTCAP: spec.softcap is not None,
        Feature.LANES: spec.lanes is not None,
    }
    pairs = [*whole.items(), *(pair for kind in spec.kinds for pair in _of_layer(kind))]
    return [feature for feature in Feature if (feature, True) in pairs]


def _of_layer(layer: LayerSpec) -> Iterator[tuple[Feature, bool]]:
    mixer, ffn = layer.mixer, layer.ffn
    yield Feature.DELTA_NET, isinstance(mixer, DeltaNet)
    yield Feature.LATENT_ATTENTION, isinstance(mixer, LatentAttention)
    yield Feature.OUTPUT_NORMS, layer.output_norms
    yield Feature.RESIDUAL_SCALE, layer.scaled
    yield Feature.GELU, ffn.activation == "gelu"
    if isinstance(mixer, Attention):
        yield Feature.SCORE_SCALE, mixer.scale is not None
        yield Feature.ATTENTION_GATE, mixer.gated
        yield Feature.VALUE_NORM, mixer.v_norm
        yield Feature.VALUES_FROM_KEYS, mixer.v_from_k
    if isinstance(ffn, Experts):
        yield Feature.SHARED_EXPERT, ffn.shared > 0
        yield Feature.SHARED_GATE, ffn.shared_gate
        yield Feature.SIGMOID_ROUTING, ffn.sigmoid is not None
        yield Feature.GROUPED_ROUTING, ffn.sigmoid is not None and ffn.sigmoid.active_groups < ffn.sigmoid.groups
        yield Feature.EXPERTS_APART, ffn.apart
