"""Laneformer. Its published config has not been seen, so no setting that changes the maths has a default here."""

from dataclasses import replace

from ..config import Config
from ..lanes import HeadForm, Lanes
from ..rope import rope_kind, rope_settings
from ..spec import ModelSpec
from ..tensor_names import TensorNames
from .common import read_decoder, read_window, read_windows

_NAMES = TensorNames(
    embedding="model.tok_embeddings",
    attention_norm="attention_norm",
    qkv=("attention.wq", "attention.wk", "attention.wv"),
    out="attention.wo",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    gate_up=("w1", "w3"),
    down="w2",
    interleaved_rope=True,
)
_HEADS: dict[str, HeadForm] = {"replicate": "mean", "vocab_parallel": "split"}
_SCALINGS = ("rope_theta", "rope_parameters", "rope_scaling", "replicated_rmsn_scale")  # That we know the meaning of.
_PLAIN_ROPE = {"rope_type", "type", "rope_theta"}


def laneformer(config: Config) -> ModelSpec:
    for key in ("use_attention_comm", "use_mlp_comm"):
        if not _flag(config, key):
            raise config.unsupported(key, "true, since no other is supported")
    for key in ("use_comm", "replicated_rmsn_scale"):  # Norm weights for each lane would show in the tensors too.
        config.only(key, True)
    for key in ("attention_bias", "mlp_bias", "tie_word_embeddings"):
        config.only(key, False)
    if config.get("quantization_config"):
        raise config.unsupported("quantization_config", "absent in this family; --weights quantises it at load")
    _check_rope(config)
    spec = read_decoder(replace(config, values={**config.values, "rms_norm_eps": config.number("norm_eps")}), 4096)
    return replace(spec.with_windows(_windows(config, len(spec.layers))), names=_NAMES, lanes=_lanes(config, spec))


def _lanes(config: Config, spec: ModelSpec) -> Lanes:
    count, form = config.integer("num_lanes", minimum=2), _head_form(config)
    sizes = {"num_key_value_heads": spec.attention.kv_heads, "intermediate_size": spec.layers[0].ffn.intermediate}
    for key, size in (sizes | {"vocab_size": spec.vocab * (1 if form == "split" else count)}).items():
        if size % count:
            raise config.wrong(key, f"a multiple of num_lanes ({count})")
    return Lanes(count, config.integer("broadcast_delay"), _flag(config, "use_early_comm"), count**0.5, form)


def _head_form(config: Config) -> HeadForm:
    if _flag(config, "pre_norm_lane_agg"):
        return "sum"
    if (kind := str(config.get("lm_head_type"))) not in _HEADS:
        raise config.unsupported("lm_head_type", " or ".join(_HEADS))
    return _HEADS[kind]


def _windows(config: Config, layers: int) -> tuple[int, ...]:
    if "sliding_window" not in config.values:
        raise config.wrong("sliding_window", "a number of positions, or null")
    window = read_window(config)
    slide = config.get("swa_layers", None if window else [])
    if not isinstance(slide, list) or any(type(each) is not int or not 0 <= each < layers for each in slide):
        raise config.wrong("swa_layers", f"a list of the layers that have the window, each from 0 to {layers - 1}")
    windows = read_windows(config, layers, window, slide)
    if windows != tuple(window * (index in slide) for index in range(layers)):
        raise config.wrong("layer_types", "sliding_attention for swa_layers, and full_attention for the others")
    return windows


def _check_rope(config: Config) -> None:
    """Its code can rescale the frequencies, by settings whose names we don't know."""
    for key, value in config.values.items():
        if value and key not in _SCALINGS and ("rope" in key or "scal" in key):
            raise config.unsupported(key, "absent, since its meaning in this family is not known")
    settings = rope_settings(config)
    if rope_kind(settings) != "llama3" and (rope_kind(settings) != "default" or set(settings.values) - _PLAIN_ROPE):
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        raise config.unsupported(key, "plain, or llama3's as transformers writes it")
    if settings.get("rope_theta") is None:
        config.number("rope_theta")


def _flag(config: Config, key: str) -> bool:
    if config.get(key) is None:
        raise config.wrong(key, "true or false")
    return config.flag(key)
