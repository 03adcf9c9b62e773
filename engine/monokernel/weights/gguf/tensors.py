"""A GGUF file's tensors, as those of a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ...model.families.common import with_names
from ...model.spec import LayerSpec, ModelSpec
from ..base import PartlyQuantised, Weights
from ..checkpoint import Checkpoint, expected_tensors
from ..formats.matrix import Quantised, stack
from ..hub import Source
from ..names import Names
from ..safetensors_io import Stored, Widened
from .header import Header, inconsistent
from .origins import Origins
from .values import mxfp4, widen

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
        self._spec, self._names = spec, Names(with_names(spec, interleaved_experts=False), ())
        origins, tied_head = Origins(header, spec), f"{spec.names.head}.weight" if spec.tied else None
        wanted = ((name, shape) for name, shape in expected_tensors(spec, self._names) if name != tied_head)
        self._plain: dict[str, Stored] = {}
        for name, shape in wanted:
            origin = origins.of(name, shape)
            self._plain[name] = Widened.of(origin.parts[0], shape, _DTYPES[spec.dtype], origin.read)
        self._mxfp4 = {
            projection.module: origins.of(projection.name("weight"), (projection.rows, projection.columns)).parts[0]
            for projection, quantised in self._names.projections()
            if quantised
        }
        last = spec.layers[-1].rope
        pairs = (spec.names.rotary_dim // 2 or len(last.frequencies),) if last else (0,)
        self._divisors = [origins.take(key, pairs) for key in _ROPE_DIVISORS if key in header.tensors]
        further = header.metadata.get(f"{header.architecture}.nextn_predict_layers", 0)
        skipped = tuple(f"blk.{len(spec.layers) + index}." for index in range(min(further, len(origins.unused))))
        if unused := [key for key in origins.unused if not key.startswith(skipped)]:
            raise inconsistent(header.file, f"it holds {min(unused)}, which its metadata has no use for")

    def open(self, source: Source) -> Weights:
        spec = self._spec
        for stored in self._divisors:
            spec = _with_divisors(spec, stored)
        weights = Checkpoint(source, self._plain, self._names, spec)
        return _Mxfp4Experts(weights, self._names, self._mxfp4) if self._mxfp4 else weights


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


class _Mxfp4Experts(PartlyQuantised):
    def __init__(self, rest: Weights, names: Names, matrices: Mapping[str, Stored]) -> None:
        super().__init__(rest)
        self._names, self._matrices = names, matrices

    def quantised_expert(
        self, layer: int, index: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Quantised]:
        return {
            field: stack([mxfp4(self._matrices[projection.module], device) for projection in stacked])
            for field, stacked in self._names.expert(layer, index).items()
        }
