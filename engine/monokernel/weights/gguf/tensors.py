"""A GGUF file's tensors, as those of a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...model.config import Config
from ...model.families.common import with_names
from ...model.quant_config import GGUF_TYPE, as_in_gguf
from ...model.spec import Format, LayerSpec, ModelSpec
from ..base import Weights
from ..checkpoint import Checkpoint, expected_tensors
from ..formats.matrix import Quantised
from ..hub import Source
from ..names import Names, Projection
from ..safetensors_io import FLOATS, Stored, Widened
from ..stored_matrices import QuantisedCheckpoint, choose_formats, describe_widened, head_of
from .header import Header, inconsistent
from .origins import Origin, Origins
from .values import widen

# Each divides a field of `Rope`: Llama 3's scaling or Gemma 4's unturned channels, and LongRoPE's two.
_ROPE_DIVISORS = {
    "rope_freqs.weight": "frequencies",
    "rope_factors_short.weight": "frequencies",
    "rope_factors_long.weight": "long_frequencies",
}
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Tensors:
    """Making it checks each name, shape and type against `spec`, from the header alone."""

    def __init__(self, header: Header, spec: ModelSpec) -> None:
        if "blk.0.ssm_in.weight" not in header.tensors:  # Only Qwen3-Next's first files have its inputs by key head.
            spec = with_names(spec, grouped_delta_net=False)
        origins, tied_head = Origins(header, spec), f"{spec.names.head}.weight" if spec.tied else None
        self._spec, wanted = spec, expected_tensors(spec, _names(spec))
        self._origins = {name: origins.of(name, shape) for name, shape in wanted if name != tied_head}
        self._matrices = _Matrices(self._origins)
        last = spec.layers[-1].rope
        pairs = (spec.names.rotary_dim // 2 or len(last.frequencies),) if last else (0,)
        self._divisors = [origins.take(key, pairs) for key in _ROPE_DIVISORS if key in header.tensors]
        further = header.metadata.get(f"{header.architecture}.nextn_predict_layers", 0)
        skipped = tuple(f"blk.{len(spec.layers) + index}." for index in range(min(further, len(origins.unused))))
        if unused := [key for key in origins.unused if not key.startswith(skipped)]:
            raise inconsistent(header.file, f"it holds {min(unused)}, which its metadata has no use for")

    def formats(self) -> dict[str, Any]:
        """The config's GGUF_FORMATS. Where most weights have to be widened all are, so that `--weights` applies."""
        spec, head = self._spec, head_of(self._spec)
        layers, widened = choose_formats(spec, _names(spec), self._matrices)
        held = spec.with_formats(layers)
        in_layers = spec.parameters - (2 - spec.tied) * spec.vocab * spec.hidden
        if not held.format or 2 * sum(each.rows * each.columns for each in widened) > in_layers:
            return {}
        format = self._matrices.format(head)
        widened += [head] * (not format and bool(self._matrices.widened_type(head)))
        return {"layers": layers, "head": format, "widened": describe_widened(widened, self._matrices)}

    def open(self, source: Source, config: Config) -> Weights:
        """`config` is the source's, with the `formats`."""
        spec = as_in_gguf(self._spec, config) if config.get(GGUF_TYPE) else self._spec
        for stored in self._divisors:
            spec = _with_divisors(spec, stored)
        names, dtype = _names(spec), _DTYPES[spec.dtype]
        rest: dict[str, Stored] = {
            name: Widened.of(origin.parts[0], shape, dtype, origin.read)
            for name, shape in expected_tensors(spec, names)
            if (origin := self._origins.get(name))
        }
        weights = Checkpoint(source, rest, names, spec)
        return _Blocks(weights, names, self._matrices) if spec.format else weights


def _names(spec: ModelSpec) -> Names:
    return Names(with_names(spec, interleaved_experts=False), ())


def _with_divisors(spec: ModelSpec, stored: Stored) -> ModelSpec:
    """For the layers that have the last one's RoPE."""
    rope, field, divisors = spec.layers[-1].rope, _ROPE_DIVISORS[stored.key], widen(stored, torch.device("cpu"))
    if rope is None or not getattr(rope, field) or not (divisors > 0).all():
        raise inconsistent(stored.file, f"{stored.key} is not positive, or does not suit its RoPE")
    frequencies = torch.tensor(getattr(rope, field))
    frequencies[: len(divisors)] /= divisors
    changed = replace(rope, **{field: tuple(frequencies.tolist())})  # type: ignore[arg-type]

    def change(layer: LayerSpec) -> LayerSpec:
        return layer.with_attention(rope=changed) if layer.rope == rope else layer

    return spec.with_layers(map(change, spec.layers))


class _Matrices:
    """Implements `StoredMatrices`."""

    def __init__(self, origins: Mapping[str, Origin]) -> None:
        self._origins = origins

    def format(self, projection: Projection) -> Format | None:
        return self._of(projection).format

    def widened_type(self, projection: Projection) -> str | None:
        return None if (kind := self._of(projection).parts[0].dtype) in FLOATS else kind

    def matrix(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> Quantised:
        return self._of(projection).quantised(device)

    def widen(self, projection: Projection, device: torch.device) -> Tensor:
        return self._of(projection).read(device)

    def _of(self, projection: Projection) -> Origin:
        return self._origins[projection.name("weight")]


class _Blocks(QuantisedCheckpoint):
    def _narrow(self, dtype: torch.dtype) -> torch.dtype:
        """No scale is rounded, so a backend that works in FP32 gets the file's values exactly."""
        return dtype
