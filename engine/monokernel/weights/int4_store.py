"""Keeps the 4-bit weights that `monokernel quantise` makes, and finds them again by their model's stored weights."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ModelError
from ..files import replacing
from ..model.formats import ENCODINGS, Format
from ..model.precision import quantised_spec
from ..model.spec import ModelSpec
from .base import Layer, PartlyQuantised, Weights, dtype_of, matrices_at
from .drafter_store import model_identity
from .formats.matrix import Quantised, bit_fields, grouped
from .hub import Source
from .safetensors_io import checksum, list_file, list_tensors

VERSION = "3"
_READ = ("1", "2", VERSION)  # The first has only int4 in its layers, and the second no K types.
FIVE_BITS: dict[Format, Format] = {"int4": "q5_0", "q4_k": "q5_k"}  # By the format of a model's other matrices.


def store() -> Path:
    if chosen := os.environ.get("MONOKERNEL_INT4"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monokernel" / "int4"


def file_for(source: Source) -> Path:
    """A fine-tune may have its base's identity, which is of samples. So the name is a checksum of every weight."""
    held = {name: stored for name, stored in list_tensors(source).items() if stored.size}
    return store() / model_identity(source) / f"{checksum(held):08x}.safetensors"


def _shown(file: Path) -> Path:
    """A server's clients see the note too, and need not learn its user's name."""
    home = Path(os.path.expanduser("~"))
    return "~" / file.relative_to(home) if file.is_relative_to(home) and home.name else file


def find_int4(source: Source, stored: Weights) -> "StoredInt4 | None":
    """A model that has no folder in the store is spared the checksum."""
    if not os.path.isdir(store() / model_identity(source)) or not os.path.isfile(file := file_for(source)):
        return None
    try:
        return StoredInt4(stored, file)
    except ModelError as error:
        raise ModelError(f"{str(error).partition(';')[0]}; delete it, or run `monokernel quantise` again") from None


def mixed_spec(stored: ModelSpec, base: Format, wider: Collection[tuple[int, str]]) -> ModelSpec:
    """In `base`, but for these matrices of these layers. Its name starts with the `--weights` that loads it."""
    five = FIVE_BITS[base]
    label = f"{base}+{five}" if wider else None
    if base != "int4":
        label = f"int4 ({label or base})"
    spec = replace(quantised_spec(stored, "int4"), layer_format=base, stored_as=label)
    return spec.with_layers(
        replace(layer, formats=tuple((name, (five,)) for name in matrices_at(spec, index) if (index, name) in wider))
        for index, layer in enumerate(spec.layers)
    )


def describe_mix(spec: ModelSpec, stored: ModelSpec) -> str:
    """How a `mixed_spec` differs from int4 at load."""
    count = sum(len(layer.formats) for layer in spec.layers)
    total = sum(len(matrices_at(spec, index)) for index in range(len(spec.layers)))
    more = spec.weight_bytes_per_token() / quantised_spec(stored, "int4").weight_bytes_per_token() - 1
    assert spec.layer_format
    five = FIVE_BITS[spec.layer_format]
    return f"{count} of the {total} matrices have 5 bits ({five}), so the kernel reads {more:.1%} more bytes a token"


class Int4Draft:
    """Collects a model's quantised parts on the host. Codes' low four bits are two to a byte, and fifth bits eight."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}

    def add_layer(self, index: int, layer: Layer, matrices: Mapping[str, Quantised]) -> None:
        self._add(str(index), layer.vectors())
        for name, matrix in matrices.items():
            fifths = _pack(matrix.codes >> 4, 1) if ENCODINGS[matrix.format].bits == 5 else None
            self._add(f"{index}.{name}", vars(matrix) | {"codes": _pack(matrix.codes & 15, 4), "fifth_bits": fifths})

    def add_head(self, head: Quantised) -> None:
        self._add("head", vars(head))

    def save(self, file: Path) -> None:
        with replacing(file) as draft:
            save_file(self._tensors, draft, {"version": VERSION, "crc32": str(checksum(self._tensors))})

    def _add(self, prefix: str, parts: Mapping[str, object]) -> None:
        for name, part in parts.items():
            if isinstance(part, Tensor):
                self._tensors[f"{prefix}.{name}"] = part.cpu().contiguous()


class StoredInt4(PartlyQuantised):
    def __init__(self, rest: Weights, file: Path) -> None:
        super().__init__(rest)
        self._tensors = list_file(file)
        with safe_open(file, framework="np") as opened:
            metadata = opened.metadata() or {}
        if metadata.get("version") not in _READ:
            raise ModelError(f"{file} is not in version 1 to {VERSION} of its format, which this release reads")
        if metadata.get("crc32") != str(checksum(self._tensors)):
            raise ModelError(f"{file} is damaged: its checksum is wrong")
        matrices = ((index, name) for index in range(len(rest.spec.layers)) for name in matrices_at(rest.spec, index))
        wider = {(index, name) for index, name in matrices if f"{index}.{name}.fifth_bits" in self._tensors}
        base: Format = "q4_k" if "0.qkv.multiples" in self._tensors else "int4"
        self.spec = mixed_spec(rest.spec, base, wider)
        self.note = f"The int4 weights are those that `monokernel quantise` calibrated, in {_shown(file)}"
        self.note += f"; {describe_mix(self.spec, rest.spec)}." if wider else "."

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        shapes, matrices = self.spec.layers[index].matrices(self.spec.hidden), {}
        for name in matrices_at(self.spec, index):
            parts, columns = self._parts(f"{index}.{name}", device), shapes[name][1]
            codes = _unpack(parts["codes"], 4, columns)
            if "fifth_bits" in parts:
                codes = codes | _unpack(parts["fifth_bits"], 1, columns) << 4
            (format,) = self.spec.formats_of(self.spec.layers[index], name)
            assert format
            scales = parts["scales"].to(dtype if format == "int4" else torch.float16)
            matrices[name] = Quantised(format, codes, scales, parts.get("zeros"), parts.get("multiples"))
        own = self._parts(str(index), device)
        vectors = {name: part.to(dtype_of(self.spec, name, dtype)) for name, part in own.items()}
        return Layer.without_matrices(vectors), matrices

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        parts = self._parts("head", device)
        return Quantised("fp8", parts["codes"], parts["scales"].to(dtype))

    def _parts(self, prefix: str, device: torch.device) -> dict[str, Tensor]:
        names = ((key.rpartition("."), stored) for key, stored in self._tensors.items())
        return {name: stored.read().to(device, copy=True) for (owner, _, name), stored in names if owner == prefix}


def _pack(fields: Tensor, bits: int) -> Tensor:
    """Neighbouring columns share a byte, from its lowest bits up."""
    each = 8 // bits
    runs = grouped(fields, each)
    return reduce(torch.bitwise_or, (runs[..., place] << place * bits for place in range(each)))


def _unpack(packed: Tensor, bits: int, columns: int) -> Tensor:
    return bit_fields(packed, bits, 1)[:, :columns].contiguous()
