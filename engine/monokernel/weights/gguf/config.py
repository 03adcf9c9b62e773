"""A GGUF file's metadata, as the config.json that its model would have."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from gguf import LlamaFileType

from ...errors import ModelError
from ...model.config import Config
from ...model.quant_config import GGUF_TYPE
from ..safetensors_io import FLOATS, Stored
from .header import Header

Values = dict[str, Any]
_DTYPES = {"F16": "float16", "F32": "float32"}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


class _Settings:
    """The keys that begin with the architecture's name."""

    def __init__(self, metadata: Config, architecture: str) -> None:
        self._metadata, self._prefix = metadata, f"{architecture}."

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(self._prefix + key, default)

    def integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        return self._metadata.integer(self._prefix + key, default, minimum=minimum)

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest number that gives the stored FP32, as its author wrote it."""
        return float(f"{self._metadata.number(self._prefix + key, default):.7g}")

    def only(self, key: str, value: object, why: str) -> None:
        if self.get(key, value) != value:
            raise self._metadata.wrong(self._prefix + key, f"{value}: {why}")


def as_config(header: Header) -> Values:
    metadata, tensors = header.metadata, header.tensors
    architecture = metadata.get("general.architecture")
    if metadata.get("general.type", "model") != "model" or architecture == "clip":
        raise ModelError(
            f"{header.file} is an adapter, a projector or the like; give the GGUF file of the model itself"
        )
    if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
        wanted = f"one that is read from GGUF: {', '.join(_ARCHITECTURES)}. For others, use the safetensors release"
        raise metadata.wrong("general.architecture", wanted)
    if not isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        raise metadata.wrong("tokenizer.ggml.tokens", "the vocabulary")
    own = _Settings(metadata, architecture)
    hidden, heads = own.integer("embedding_length"), own.integer("attention.head_count")
    head_dim = own.integer("attention.key_length", hidden // heads)
    own.only("rope.dimension_count", head_dim, "RoPE on part of a head is not supported")
    shared = {
        "hidden_size": hidden,
        "intermediate_size": own.integer("feed_forward_length"),
        "num_hidden_layers": own.integer("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.integer("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": len(tokens),
        "max_position_embeddings": own.integer("context_length"),
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(own),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    return shared | _storage(header) | _ARCHITECTURES[architecture](own, tensors)


def _rope(own: _Settings) -> Values:
    base = {"rope_theta": own.number("rope.freq_base", 10_000)}
    for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor"):
        own.only(f"rope.scaling.{key}", 1, "this RoPE setting is not supported")
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or not factor:
        return base
    given = {name: value for key, name in _YARN.items() if (value := own.get(f"rope.scaling.{key}"))}
    return base | {"rope_type": kind, "factor": factor} | (given if kind == "yarn" else {})


def _storage(header: Header) -> Values:
    """A file does not say what its weights were before they were quantised. BF16 has the range for any model."""
    held: Counter[str] = Counter()
    for stored in header.tensors.values():
        held[stored.dtype] += stored.size
    commonest = max(held, key=held.__getitem__, default="F32")
    if not (quantised := [kind for kind, _ in held.most_common() if kind not in FLOATS]):
        return {"dtype": _DTYPES.get(commonest, "bfloat16")}
    names = {int(each): each.name.removeprefix("MOSTLY_") for each in LlamaFileType if "MOSTLY_" in each.name}
    code = header.metadata.get("general.file_type")
    name = names.get(code) if type(code) is int else None
    return {"dtype": "bfloat16", GGUF_TYPE: name if name and name not in FLOATS else quantised[0]}


def _llama(own: _Settings, tensors: Mapping[str, Stored]) -> Values:
    """Mistral's files are among these, and have no window."""
    own.only("expert_count", 0, "Mixtral's experts are not supported")
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_down.bias" in tensors}


def _experts(own: _Settings) -> Values:
    return {"num_local_experts": own.integer("expert_count"), "num_experts_per_tok": own.integer("expert_used_count")}


def _qwen3_moe(own: _Settings, tensors: Mapping[str, Stored]) -> Values:
    width = own.integer("expert_feed_forward_length")
    return _experts(own) | {"model_type": "qwen3_moe", "moe_intermediate_size": width, "norm_topk_prob": True}


def _gpt_oss(own: _Settings, tensors: Mapping[str, Stored]) -> Values:
    """Experts that are all in MXFP4 stay so."""
    values = _experts(own) | {
        "model_type": "gpt_oss",
        "intermediate_size": own.integer("expert_feed_forward_length"),
        "sliding_window": own.integer("attention.sliding_window"),
        "rope_parameters": _rope(own) | {"truncate": False},  # As its authors have it; the file has no such key.
    }
    experts = {name for name in tensors if name.endswith("_exps.weight")}
    if all(tensors[name].dtype == "MXFP4" for name in experts):
        values["quantization_config"] = {"quant_method": "mxfp4"}
        rest = Counter(each.dtype for name, each in tensors.items() if name not in experts and each.dtype not in FLOATS)
        values[GGUF_TYPE] = max(rest, key=rest.__getitem__, default=None)
    return values


_ARCHITECTURES: dict[str, Callable[[_Settings, Mapping[str, Stored]], Values]] = {
    "gpt-oss": _gpt_oss,
    "llama": _llama,
    "qwen2": lambda own, tensors: {"model_type": "qwen2"},
    "qwen3": lambda own, tensors: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
}
