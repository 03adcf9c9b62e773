"""A model's safetensors files, checked against its config up front and read a piece at a time."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import ModelError
from .families import read_spec
from .files import Config
from .hub import Source
from .spec import Dtype, ModelSpec
from .weights import Layer

Shape = tuple[int, ...]

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _FINAL_NORM, _HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: Shape
    dtype: str

    def read(self) -> Tensor:
        """A view of the mapped file."""
        with _open(self.file) as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor


class Checkpoint:
    """Implements `Weights`."""

    def __init__(self, source: Source, tensors: dict[str, Stored] | None = None) -> None:
        """A quantised checkpoint passes the `tensors` that are left once it has taken its matrices."""
        spec = read_spec(Config.read(source.folder / "config.json"))
        self._tensors = tensors = list_tensors(source) if tensors is None else tensors
        if spec.tied and (shared := tensors.get(_EMBEDDING) or tensors.get(_HEAD)):
            tensors.setdefault(_EMBEDDING, shared)
            tensors.setdefault(_HEAD, shared)
        _check(spec, tensors, source.folder)

        embedding, head = tensors[_EMBEDDING], tensors[_HEAD]
        tied = spec.tied and (embedding is head or torch.equal(embedding.read(), head.read()))
        # 16-bit weights run as stored, whatever the config says: converting BF16 to FP16 or back loses range or bits.
        stored = _DTYPES[tensors.get("model.layers.0.mlp.down_proj.weight", embedding).dtype]
        self.spec = replace(spec, tied=tied, dtype=spec.dtype if stored == "float32" else stored)

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._stack([_EMBEDDING], device, dtype)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        return Layer(**self.tensors(index, device, dtype))

    def tensors(self, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """The fields of `Layer` that are stored unquantised."""
        parts = _layer_parts(self.spec, index)
        return {field: self._stack(list(shapes), device, dtype) for field, shapes in parts.items()}

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._stack([_FINAL_NORM], device, dtype)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._stack([_HEAD], device, dtype)

    def _stack(self, names: list[str], device: torch.device, dtype: torch.dtype) -> Tensor:
        """Always a copy, so that a running model does not depend on its files."""
        pieces = [self._tensors[name] for name in names]
        rows = [piece.shape[0] for piece in pieces]
        stacked = torch.empty((sum(rows), *pieces[0].shape[1:]), device=device, dtype=dtype)
        for target, piece in zip(torch.split(stacked, rows), pieces, strict=True):
            target.copy_(piece.read())
        return stacked


def projections(spec: ModelSpec, index: int) -> dict[str, dict[str, Shape]]:
    """For each matrix of `Layer`, the stored modules that are stacked to make it."""
    attention, mlp = f"model.layers.{index}.self_attn", f"model.layers.{index}.mlp"
    kv_dim = spec.kv_heads * spec.head_dim
    qkv = {"q": spec.q_dim, "k": kv_dim, "v": kv_dim}
    return {
        "qkv": {f"{attention}.{name}_proj": (rows, spec.hidden) for name, rows in qkv.items()},
        "out": {f"{attention}.o_proj": (spec.hidden, spec.q_dim)},
        "gate_up": {f"{mlp}.{name}_proj": (spec.intermediate, spec.hidden) for name in ("gate", "up")},
        "down": {f"{mlp}.down_proj": (spec.hidden, spec.intermediate)},
    }


def has_bias(spec: ModelSpec, matrix: str) -> bool:
    return {"qkv": spec.qkv_bias, "out": spec.out_bias}.get(matrix, spec.mlp_bias)


def _layer_parts(spec: ModelSpec, index: int) -> dict[str, dict[str, Shape]]:
    """For each unquantised field of `Layer`, the stored tensors that are stacked to make it."""
    norms = {"attention_norm": ("input_layernorm", spec.hidden), "mlp_norm": ("post_attention_layernorm", spec.hidden)}
    if spec.qk_norm:
        norms |= {field: (f"self_attn.{field}", spec.head_dim) for field in ("q_norm", "k_norm")}

    parts: dict[str, dict[str, Shape]] = {}
    for field, modules in projections(spec, index).items():
        if spec.layer_format is None:
            parts[field] = {f"{module}.weight": shape for module, shape in modules.items()}
        if has_bias(spec, field):
            parts[f"{field}_bias"] = {f"{module}.bias": shape[:1] for module, shape in modules.items()}
    return parts | {field: {f"model.layers.{index}.{name}.weight": (size,)} for field, (name, size) in norms.items()}


def _expected(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    yield _EMBEDDING, (spec.vocab, spec.hidden)
    for index in range(spec.layers):
        for shapes in _layer_parts(spec, index).values():
            yield from shapes.items()
    yield _FINAL_NORM, (spec.hidden,)
    yield _HEAD, (spec.vocab, spec.hidden)


def _check(spec: ModelSpec, tensors: Mapping[str, Stored], folder: Path) -> None:
    # Old checkpoints store RoPE's frequencies, which the config also gives.
    unused = {name for name in tensors if name.startswith(("model.", "lm_head.")) and "rotary_emb" not in name}
    for name in sorted(unused):
        if tensors[name].dtype not in _DTYPES:
            raise ModelError(
                f"{tensors[name].file}: {name} is stored as {tensors[name].dtype}. "
                "Quantised tensors that config.json does not describe can't be read; use the BF16 or FP16 release"
            )
    for name, shape in _expected(spec):
        if name not in tensors:
            fix = "set tie_word_embeddings if the embedding is the head" if name == _HEAD else "download them again"
            raise ModelError(f"{folder}: the weights lack {name}, which config.json calls for; {fix}")
        if tensors[name].shape != shape:
            raise ModelError(
                f"{tensors[name].file}: {name} has shape {list(tensors[name].shape)}, but config.json implies "
                f"{list(shape)}; use the config that came with these weights"
            )
        unused.discard(name)
    if unused:
        raise ModelError(
            f"{folder}: the weights hold {min(unused)}, which config.json has no use for. Skipping it could give "
            "wrong text; use an unquantised release, with the config that came with it"
        )


def _weight_files(source: Source) -> list[Path]:
    if source.has(_SINGLE):
        names = [_SINGLE]
    elif source.has(_INDEX):
        source.fetch([_INDEX], "Downloading the index")
        index = Config.read(source.folder / _INDEX)
        listed = index.section("weight_map").values.values()
        if not listed or not all(isinstance(name, str) and _is_shard_name(name) for name in listed):
            raise index.wrong("weight_map", "a map from tensors to .safetensors files in the same folder")
        names = sorted(set(listed))
    else:
        raise ModelError(
            f"{source.folder} has neither {_SINGLE} nor {_INDEX}; download the weights as safetensors "
            "(.bin, .pt and .gguf files are not read)"
        )
    source.fetch([glob.escape(name) for name in names], "Downloading weights")
    return [source.folder / name for name in names]


def _is_shard_name(name: str) -> bool:
    return PurePath(name).name == name and name.endswith(".safetensors")


def list_tensors(source: Source) -> dict[str, Stored]:
    tensors = {}
    for path in _weight_files(source):
        with _open(path) as file:
            for key in file.keys():  # noqa: SIM118 - not a mapping
                piece = file.get_slice(key)
                # A decoder saved without its head has no "model." in its names.
                name = f"model.{key}" if key.startswith(("embed_tokens.", "layers.", "norm.")) else key
                tensors[name] = Stored(path, key, tuple(piece.get_shape()), piece.get_dtype())
    return tensors


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ModelError(f"{path} is missing; download the model again")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error}") from None
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(64).startswith(b"version https://git-lfs"):
                raise ModelError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
        raise ModelError(f"{path} is cut off or damaged ({error}); delete it and download it again") from None
