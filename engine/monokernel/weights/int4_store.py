"""Keeps the 4-bit weights that `monokernel quantise` makes, and finds them again by their model's stored weights."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ModelError
from ..files import replacing
from ..model.precision import quantised_spec
from .base import Layer, PartlyQuantised, Weights, dtype_of, matrices_at
from .drafter_store import model_identity
from .formats.matrix import Quantised
from .hub import Source
from .safetensors_io import checksum, list_file, list_tensors

VERSION = "1"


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


class Int4Draft:
    """Collects a model's quantised parts on the host. Codes of 4 bits are held two to a byte."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}

    def add_layer(self, index: int, layer: Layer, matrices: Mapping[str, Quantised]) -> None:
        self._add(str(index), layer.vectors())
        for name, matrix in matrices.items():
            codes = F.pad(matrix.codes, (0, matrix.codes.shape[1] % 2))
            self._add(f"{index}.{name}", vars(replace(matrix, codes=codes[:, ::2] | codes[:, 1::2] << 4)))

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
        self.spec, self._tensors = quantised_spec(rest.spec, "int4"), list_file(file)
        self.note = f"The int4 weights are those that `monokernel quantise` calibrated, in {_shown(file)}."
        with safe_open(file, framework="np") as opened:
            metadata = opened.metadata() or {}
        if metadata.get("version") != VERSION:
            raise ModelError(f"{file} is not in version {VERSION} of its format, which this release reads")
        if metadata.get("crc32") != str(checksum(self._tensors)):
            raise ModelError(f"{file} is damaged: its checksum is wrong")

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        shapes, matrices = self.spec.layers[index].matrices(self.spec.hidden), {}
        for name in matrices_at(self.spec, index):
            parts = self._parts(f"{index}.{name}", device)
            codes = torch.stack([parts["codes"] & 15, parts["codes"] >> 4], -1).flatten(1)[:, : shapes[name][1]]
            matrices[name] = Quantised("int4", codes.contiguous(), parts["scales"].to(dtype), parts["zeros"])
        own = self._parts(str(index), device)
        vectors = {name: part.to(dtype_of(self.spec, name, dtype)) for name, part in own.items()}
        return Layer.without_matrices(vectors), matrices

    def quantised_head(self, device: torch.device, dtype: torch.dtype) -> Quantised:
        parts = self._parts("head", device)
        return Quantised("fp8", parts["codes"], parts["scales"].to(dtype))

    def _parts(self, prefix: str, device: torch.device) -> dict[str, Tensor]:
        names = ((key.rpartition("."), stored) for key, stored in self._tensors.items())
        return {name: stored.read().to(device, copy=True) for (owner, _, name), stored in names if owner == prefix}
