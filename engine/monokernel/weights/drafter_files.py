"""An EAGLE-3 drafter as a folder, in SpecForge's layout or that of speculators. We write the first."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ModelError
from ..files import replacing
from ..model.config import Config
from ..model.drafter import DrafterSpec, drafter_config, read_drafter_spec
from .base import Layer, Weights
from .drafter import DrafterWeights
from .hub import Source
from .safetensors_io import Shape, checksum, list_tensors

VERSION = 1
CONFIG, TENSORS = "config.json", "model.safetensors"
_OURS = "monokernel"  # The key of our section, in the config and in the tensors' metadata.
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"
_OWN_FIELDS = ("fc", "embedding_norm", "final_norm", "head", "tap_norm", "embedding")  # The others are the layer's.


@dataclass(frozen=True)
class Origin:
    """The model that `learn` made a drafter for."""

    model: str
    identity: str


@dataclass(frozen=True)
class Training:
    """What has gone into a drafter over all its runs, and what it scored in the last."""

    seconds: float = 0.0
    steps: int = 0
    tokens_per_step: float = 1.0


def target_head(target: Weights) -> Tensor:
    """In FP32, less its mean row. That shifts all logits alike, and spares 16-bit products a large common term."""
    head = target.head(torch.device("cpu"), torch.float32)
    return head.sub_(head.mean(0))


def read_origin(config: Config) -> Origin | None:
    """None for a drafter that others made."""
    if config.get(_OURS) is None:
        return None
    ours = config.section(_OURS)
    if ours.integer("version") != VERSION:
        raise ours.wrong("version", f"{VERSION} for this release; upgrade monokernel to read a later one")
    return Origin(str(ours.get("model")), str(ours.get("identity")))


def read_drafter(source: Source, name: str, target: Weights) -> DrafterWeights:
    config = Config.read(source.folder / CONFIG)
    spec, ours = read_drafter_spec(config, target.spec), read_origin(config) is not None
    found = {
        key.removeprefix("model.").replace("layers.0.", "midlayer."): stored.read().clone()
        for key, stored in list_tensors(source).items()
        if key != "t2d" and not key.startswith("verifier_") and "rotary_emb" not in key
    }
    if ours and _metadata(source.folder / TENSORS).get("crc32") != checksum(found):
        raise ModelError(f"{source.folder / TENSORS} is damaged: its checksum is wrong")

    def take(key: str, shape: Shape) -> Tensor:
        if key not in found:
            raise ModelError(f"{source.folder}: the weights lack {key}, which {CONFIG} calls for")
        tensor = found.pop(key)
        if tensor.shape != shape:
            raise ModelError(f"{source.folder}: {key} has shape {list(tensor.shape)}, and {CONFIG} implies {[*shape]}")
        if ours and tensor.dtype == torch.int8:
            tensor = (tensor * take(f"{key}_rows", (shape[0], 1)) * take(f"{key}_columns", shape[1:])).bfloat16()
        if tensor.is_floating_point() == (key == "d2t") or not tensor.isfinite().all():
            raise ModelError(f"{source.folder}: {key} is quantised, or holds a value that is not a number")
        return tensor

    whole = spec.vocab == target.spec.vocab and "d2t" not in found
    ids = torch.arange(spec.vocab) + (0 if whole else take("d2t", (spec.vocab,)))  # It holds offsets.
    if ids.min() < 0 or ids.max() >= target.spec.vocab:
        raise ModelError(f"{source.folder}: d2t leads outside the model's {target.spec.vocab:,} tokens")
    if _HEAD not in found and ours:
        found[_HEAD] = target_head(target)[ids].bfloat16()
    names = _names(spec)
    if _EMBEDDING in found or spec.hidden != spec.target_hidden:
        names["embedding"] = {_EMBEDDING: (target.spec.vocab, spec.hidden)}
    fields = {field: torch.cat([take(*part) for part in parts.items()]) for field, parts in names.items()}
    if found:
        raise ModelError(f"{source.folder}: the weights hold {min(found)}, which {CONFIG} has no use for")
    own: dict[str, Any] = {field: fields.pop(field) for field in _OWN_FIELDS if field in fields}
    return _sharing_embedding(DrafterWeights(spec, name, layer=Layer(**fields), target_ids=ids, **own), target)


def read_training(folder: Path) -> Training:
    try:
        return Training(**_metadata(folder / TENSORS)["training"])
    except (KeyError, TypeError):
        raise ModelError(f"{folder / TENSORS} is damaged: it does not say how it was trained") from None


def write_drafter(
    folder: Path, drafter: DrafterWeights, target: Weights, origin: Origin, training: Training, compact: bool = False
) -> None:
    """With `compact`, matrices take 8 bits, and the head is left out: it must be rows of `target_head`.

    All that changes from run to run is in the one file of tensors, so a folder never holds half of each.
    """
    fields = vars(drafter) | vars(drafter.layer)
    tensors = {"d2t": drafter.target_ids.cpu() - torch.arange(drafter.spec.vocab)}
    for field, parts in _names(drafter.spec).items():
        for key, part in zip(parts, fields[field].split([shape[0] for shape in parts.values()]), strict=True):
            if not compact or part.ndim == 1:
                tensors[key] = part.to("cpu", torch.bfloat16, copy=True)
            elif key != _HEAD:
                tensors |= {key + suffix: each.cpu() for suffix, each in _in_8_bits(part.float()).items()}
    ours = {"crc32": checksum(tensors), "training": vars(training)}
    tensors["t2d"] = torch.zeros(target.spec.vocab, dtype=torch.bool).index_fill_(0, drafter.target_ids.cpu(), True)
    config = drafter_config(drafter.spec, target.spec) | {_OURS: {"version": VERSION, **vars(origin)}}
    with replacing(folder / CONFIG) as config_draft, replacing(folder / TENSORS) as draft:
        config_draft.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        try:
            save_file(tensors, draft, {"format": "pt", _OURS: json.dumps(ours)})
        except SafetensorError as error:
            raise OSError(str(error)) from None


def _names(spec: DrafterSpec) -> dict[str, dict[str, Shape]]:
    """For each field of the weights or of their layer, the stored tensors that are stacked to make it."""
    hidden, mixer, ffn, shapes = spec.hidden, spec.layer.attention, spec.layer.ffn, spec.matrices()
    attention, mlp = "midlayer.self_attn", "midlayer.mlp"
    qkv = {f"{attention}.q_proj": mixer.q_dim} | {f"{attention}.{name}_proj": mixer.kv_dim for name in "kv"}
    projections = {
        "qkv": (qkv, mixer.qkv_bias),
        "out": ({f"{attention}.o_proj": hidden}, mixer.out_bias),
        "gate_up": (dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], ffn.intermediate), ffn.bias),
        "down": ({f"{mlp}.down_proj": hidden}, ffn.bias),
    }
    names: dict[str, dict[str, Shape]] = {
        "fc": {"fc.weight": shapes["fc"]},
        "embedding_norm": {"midlayer.input_layernorm.weight": (hidden,)},
        "attention_norm": {"midlayer.hidden_norm.weight": (hidden,)},
        "mlp_norm": {"midlayer.post_attention_layernorm.weight": (hidden,)},
        "final_norm": {"norm.weight": (hidden,)},
        "head": {_HEAD: shapes["head"]},
    }
    for field, (parts, biased) in projections.items():
        names[field] = {f"{part}.weight": (rows, shapes[field][1]) for part, rows in parts.items()}
        if biased:
            names[f"{field}_bias"] = {f"{part}.bias": (rows,) for part, rows in parts.items()}
    if mixer.qk_norm:
        names |= {norm: {f"{attention}.{norm}.weight": (mixer.head_dim,)} for norm in ("q_norm", "k_norm")}
    if spec.tap_norm == "each":
        names["tap_norm"] = {f"fc_norm.{tap}.weight": (spec.target_hidden,) for tap in range(len(spec.taps))}
    elif spec.tap_norm:
        names["tap_norm"] = {"input_norm.weight": shapes["fc"][1:]}
    return names


def _sharing_embedding(drafter: DrafterWeights, target: Weights) -> DrafterWeights:
    """Many published drafters carry a copy of the model's."""
    own = drafter.embedding
    if own is not None and torch.equal(own, target.embedding(own.device, own.dtype)):
        return replace(drafter, embedding=None)
    return drafter


def _in_8_bits(matrix: Tensor) -> dict[str, Tensor]:
    """By suffix. Columns have scales too, since those of `fc` differ as much as the target's channels do."""
    columns = matrix.square().mean(0).sqrt().clamp_min(1e-20)
    rows = (matrix / columns).abs().amax(1, keepdim=True).clamp_min(1e-20) / 127
    return {"": (matrix / columns / rows).round().to(torch.int8), "_rows": rows, "_columns": columns}


def _metadata(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="np") as file:
            return dict(json.loads((file.metadata() or {})[_OURS]))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        raise ModelError(f"{path} is damaged: its description can't be read") from None
