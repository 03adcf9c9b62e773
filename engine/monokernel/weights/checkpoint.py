"""A model's tensors, checked against its config up front and read a piece at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.config import Config
from ..model.families import read_spec
from ..model.formats import needs_bfloat16
from ..model.spec import Dtype, ModelSpec
from .arrange import arrange
from .base import Layer, dtype_of
from .hub import Source
from .names import Names, Projection
from .safetensors_io import Shape, Stored, list_tensors

_DTYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Checkpoint:
    """Implements `Weights`."""

    def __init__(
        self,
        source: Source,
        tensors: dict[str, Stored] | None = None,
        names: Names | None = None,
        spec: ModelSpec | None = None,
    ) -> None:
        """A quantised checkpoint passes its `names`, and the `tensors` that are left once it has taken its matrices."""
        spec = spec or read_spec(Config.read(source.folder / "config.json"))
        listed = list_tensors(source) if tensors is None else tensors
        drafting = (f"{spec.names.mtp.layer}.",) if spec.names.mtp else ()
        self._tensors = tensors = {name: each for name, each in listed.items() if not name.startswith(drafting)}
        self._names = names or Names(spec, tensors)
        embedding_name, head_name = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        if spec.tied and (shared := tensors.get(embedding_name) or tensors.get(head_name)):
            tensors.setdefault(embedding_name, shared)
            tensors.setdefault(head_name, shared)
        _check(expected_tensors(spec, self._names), tensors, source.folder, head_name)

        embedding, head = tensors[embedding_name], tensors[head_name]
        tied = spec.tied and (embedding is head or torch.equal(embedding.read(), head.read()))
        # 16-bit weights run as stored, whatever the config says: converting BF16 to FP16 or back loses range or bits.
        first_down = spec.names.in_layer(0, f"{spec.names.mlp}.{spec.names.down}.weight")
        stored = _DTYPES[tensors.get(first_down, embedding).dtype]
        settled = stored == "float32" or needs_bfloat16(spec.format)
        self.spec = replace(spec, tied=tied, dtype=spec.dtype if settled else stored)

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._copy(f"{self.spec.names.embedding}.weight", device, dtype)

    def layer(self, index: int, device: torch.device, dtype: torch.dtype) -> Layer:
        """Where the matrices are quantised, only the vectors."""
        parts = {
            field: self._copy(name, device, dtype_of(self.spec, field, dtype))
            for field, (name, _) in self._names.vectors(index).items()
        }
        own = self._names.layer(index)
        for field, stacked in own.items():
            if stacked[0].biased:
                parts[f"{field}_bias"] = self._stack(stacked, "bias", device, dtype)
        if (experts := self.spec.layers[index].experts) and experts.bias:
            each, host = [self._names.expert(index, expert) for expert in range(experts.count)], torch.device("cpu")
            for field in each[0]:
                rows = [self._stack(expert[field], "bias", host, dtype) for expert in each]
                parts[f"{field}_bias"] = torch.stack(rows).to(device)
        plain = {} if self.spec.layer_format else own
        matrices = {field: self._stack(stacked, "weight", device, dtype) for field, stacked in plain.items()}
        return arrange(self.spec, index, parts | matrices)

    def expert(self, layer: int, index: int, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        own = self._names.expert(layer, index)
        return {field: self._stack(stacked, "weight", device, dtype) for field, stacked in own.items()}

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored = self._copy(f"{self.spec.names.final_norm}.weight", device, dtype_of(self.spec, "final_norm", dtype))
        return stored + 1 if self.spec.names.zero_centred_norms else stored

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._copy(f"{self.spec.names.head}.weight", device, dtype).flatten(0, -2)

    def _copy(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Never a view, so that a running model does not depend on its files."""
        return self._tensors[name].read().to(device, dtype, copy=True)

    def _stack(self, projections: Sequence[Projection], part: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        rows = [projection.rows for projection in projections]
        shape = (sum(rows), projections[0].columns) if part == "weight" else (sum(rows),)
        stacked = torch.empty(shape, device=device, dtype=dtype)
        for target, projection in zip(torch.split(stacked, rows), projections, strict=True):
            target.copy_(projection.read(self._tensors, part, device))
        return stacked


def expected_tensors(spec: ModelSpec, names: Names) -> Iterator[tuple[str, Shape]]:
    yield f"{spec.names.embedding}.weight", (spec.vocab, spec.hidden)
    for projection, quantised in names.projections():
        if not quantised:
            yield projection.name("weight"), projection.shape("weight", (projection.rows, projection.columns))
        if projection.biased:
            yield projection.name("bias"), projection.shape("bias", (projection.rows,))
    for index in range(len(spec.layers)):
        yield from names.vectors(index).values()
    yield f"{spec.names.final_norm}.weight", (spec.hidden,)
    runs = (spec.lanes.count,) if spec.lanes and spec.lanes.head == "split" else ()
    yield f"{spec.names.head}.weight", (*runs, spec.vocab // prod(runs), spec.hidden)


def _check(expected: Iterator[tuple[str, Shape]], tensors: Mapping[str, Stored], folder: Path, head: str) -> None:
    # Old checkpoints store RoPE's frequencies, which the config also gives.
    unused = {name for name in tensors if name.startswith(("model.", "lm_head.")) and "rotary_emb" not in name}
    for name in sorted(unused):
        if tensors[name].dtype not in _DTYPES:
            raise ModelError(
                f"{tensors[name].file}: {name} is stored as {tensors[name].dtype}. "
                "Quantised tensors that config.json does not describe can't be read; use the BF16 or FP16 release"
            )
    for name, shape in expected:
        if name not in tensors:
            fix = "set tie_word_embeddings if the embedding is the head" if name == head else "download them again"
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
