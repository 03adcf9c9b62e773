"""A GGUF file's tensors, as those of a checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import gguf
import torch
from torch import Tensor

from ...errors import ModelError
from ...model.spec import ModelSpec
from ..base import PartlyQuantised, Weights
from ..checkpoint import Checkpoint, expected_tensors
from ..formats import ggml
from ..formats.matrix import Quantised, slabs, stack
from ..hub import Source
from ..names import Names
from ..safetensors_io import FLOATS, Shape, Stored, Widened
from .header import Header, inconsistent

_ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, as a number for each frequency.
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Tensors:
    """Making it checks each name, shape and type against `spec`, from the header alone."""

    def __init__(self, header: Header, spec: ModelSpec) -> None:
        self._header, self._spec, self._unused = header, spec, set(header.tensors)
        self._architecture = architecture = header.metadata.get("general.architecture")
        family = next(family for family, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._their_names = gguf.get_tensor_name_map(family, len(spec.layers))
        self._names = Names(replace(spec, names=replace(spec.names, interleaved_experts=False)), ())

        tied_head = f"{spec.names.head}.weight" if spec.tied else None
        wanted = expected_tensors(spec, self._names)
        self._plain = {name: self._take(name, shape) for name, shape in wanted if name != tied_head}
        self._mxfp4 = {
            projection.module: self._take(projection.name("weight"), (projection.rows, projection.columns))
            for projection, quantised in self._names.projections()
            if quantised
        }
        self._divisors = None
        if _ROPE_DIVISORS in header.tensors:
            self._divisors = self._checked(_ROPE_DIVISORS, (len(spec.attention.rope.frequencies),))
        if self._unused:
            raise inconsistent(header.file, f"it holds {min(self._unused)}, which its metadata has no use for")

    def open(self, source: Source) -> Weights:
        dtype = _DTYPES[self._spec.dtype]
        tensors: dict[str, Stored] = {
            name: Widened.of(stored, stored.shape, dtype, partial(self._read, stored))
            for name, stored in self._plain.items()
        }
        spec = self._spec
        if self._divisors:
            rope, divisors = spec.attention.rope, _widen(self._divisors, torch.device("cpu"))
            if not (divisors > 0).all():
                raise inconsistent(self._header.file, f"{_ROPE_DIVISORS} must be positive")
            frequencies = tuple((torch.tensor(rope.frequencies) / divisors).tolist())
            spec = spec.with_attention(rope=replace(rope, frequencies=frequencies))
        weights = Checkpoint(source, tensors, self._names, spec)
        return _Mxfp4Experts(weights, self._names, self._mxfp4) if self._mxfp4 else weights

    def _take(self, name: str, shape: Shape) -> Stored:
        """One tensor holds a matrix of all of a layer's experts."""
        expert, suffixed = _EXPERT.search(name), name if name.endswith((".weight", ".bias")) else f"{name}.weight"
        module, _, part = _EXPERT.sub("", suffixed).rpartition(".")
        key = f"{self._their_names.get_name(module)}.{part}"
        if expert and (experts := self._spec.experts):
            return self._checked(key, (experts.count, *shape)).row(int(expert[1]))
        return self._checked(key, shape)

    def _checked(self, key: str, shape: Shape) -> Stored:
        if (stored := self._header.tensors.get(key)) is None:
            raise inconsistent(self._header.file, f"it lacks {key}, which its metadata calls for")
        if stored.shape != shape:
            problem = f"{key} has the shape {list(stored.shape)}, and its metadata implies {list(shape)}"
            raise inconsistent(stored.file, problem)
        if stored.dtype not in (*FLOATS, *ggml.TYPES) and not hasattr(gguf.quants, stored.dtype):
            raise ModelError(f"{stored.file}: {key} is {stored.dtype}, which is not read; use another, such as Q4_K_M")
        self._unused.discard(key)
        return stored

    def _read(self, stored: Stored, device: torch.device) -> Tensor:
        values = _widen(stored, device)
        if self._architecture == "llama" and (".attn_q." in stored.key or ".attn_k." in stored.key):
            # There the two channels that RoPE turns together are neighbours. Here they are half a head apart.
            pairs = torch.unflatten(values, 0, (-1, self._spec.attention.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2)
        return values


class _Mxfp4Experts(PartlyQuantised):
    def __init__(self, rest: Weights, names: Names, matrices: Mapping[str, Stored]) -> None:
        super().__init__(rest)
        self._names, self._matrices = names, matrices

    def quantised_expert(
        self, layer: int, index: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Quantised]:
        return {
            field: stack([_mxfp4(self._matrices[projection.module], device) for projection in stacked])
            for field, stacked in self._names.expert(layer, index).items()
        }


def _mxfp4(stored: Stored, device: torch.device) -> Quantised:
    matrix = ggml.unpack_mxfp4(_blocks(stored).to(device).flatten(0, 1), stored.shape[0])
    if flaw := matrix.flaw():
        raise inconsistent(stored.file, f"{stored.key} has {flaw}")
    return matrix


def _widen(stored: Stored, device: torch.device) -> Tensor:
    """The exact values, in FP32 where they are quantised."""
    if stored.dtype in FLOATS:
        return stored.read()
    blocks = _blocks(stored)
    values = torch.empty(len(blocks), stored.shape[-1], device=device)
    for rows in slabs(values):
        if unpack := ggml.TYPES.get(stored.dtype):
            values[rows] = unpack(blocks[rows].to(device).flatten(0, 1)).widen().view(-1, stored.shape[-1])
        else:
            kind = gguf.GGMLQuantizationType[stored.dtype]
            values[rows] = torch.from_numpy(gguf.dequantize(blocks[rows].flatten(1).numpy(), kind))
    if not values.sum().isfinite():
        raise inconsistent(stored.file, f"{stored.key} has a weight that is not a number")
    return values.view(stored.shape)


def _blocks(stored: Stored) -> Tensor:
    """uint8 [rows, blocks, bytes]."""
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored.dtype]]
    return replace(stored, dtype="U8", shape=(stored.size,)).read().view(-1, stored.shape[-1] // columns, size)
