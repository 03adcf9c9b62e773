"""Finds a model's safetensors files, and reads one tensor of them at a time."""

import glob
import json
import mmap
import os
import re
import reprlib
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ModelError
from ..model.config import Config, fetch_again
from .hub import Source

Shape = tuple[int, ...]

MOST_AXES = 8
FLOATS = ("BF16", "F16", "F32")
_WRAPPED = re.compile(r"^(model\.)?language_model\.(model\.)?")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies.

    safetensors' own reader would parse a header of thousands of tensors for each, or else keep whole shards mapped.
    """

    file: Path
    key: str
    shape: Shape
    dtype: str  # As safetensors names it.
    start: int
    size: int  # In bytes.

    def row(self, index: int) -> "Stored":
        """One step along the first axis."""
        size = self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], start=self.start + index * size, size=size)

    def raw(self) -> Tensor:
        """Its bytes, as `read` gives a tensor."""
        return replace(self, dtype="U8", shape=(self.size,)).read()

    def read(self, device: torch.device | None = None) -> Tensor:
        """A view of this part of the file, which stays mapped only as long as the view lives."""
        if self.dtype not in _DTYPES or not prod(self.shape):
            raise ModelError(
                f"{self.file}: {self.key} is {self.dtype} {list(self.shape)}, which can't be read; "
                "use the BF16 or FP16 release"
            )
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        try:
            with self.file.open("rb") as file:
                pages = mmap.mmap(file.fileno(), lead + self.size, offset=self.start - lead, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.file} can't be read: {error}") from None
        return torch.frombuffer(pages, dtype=_DTYPES[self.dtype], offset=lead).view(self.shape)


@dataclass(frozen=True)
class Widened(Stored):
    """Stands in for a plain tensor of this shape and dtype, and is worked out from what the file holds."""

    make: Callable[[torch.device], Tensor]

    @classmethod
    def of(cls, stored: Stored, shape: Shape, dtype: str, make: Callable[[torch.device], Tensor]) -> "Widened":
        return cls(stored.file, stored.key, shape, dtype, stored.start, stored.size, make)

    def read(self, device: torch.device | None = None) -> Tensor:
        """Not yet rounded to its dtype. The work is done on `device`, and what needs none stays on the host."""
        return self.make(device or torch.device("cpu"))


def list_tensors(source: Source) -> dict[str, Stored]:
    if (own := source.tensors()) is not None:
        return own
    tensors = {key: stored for path in _weight_files(source) for key, stored in list_file(path).items()}
    bare = ("embed_tokens.", "layers.", "norm.")  # A decoder saved without its head has no "model." in its names.
    return _unwrapped({f"model.{key}" if key.startswith(bare) else key: stored for key, stored in tensors.items()})


def list_file(path: Path) -> dict[str, Stored]:
    tensors, (header, data) = {}, _header(path)
    header.pop("__metadata__", None)
    for key, entry in header.items():
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str) or len(entry["shape"]) > MOST_AXES:
            raise ModelError(f"{path}: its header's entry for {reprlib.repr(key)} is damaged; {fetch_again(path)}")
        start, end = entry["data_offsets"]
        tensors[key] = Stored(path, key, tuple(entry["shape"]), entry["dtype"], data + start, end - start)
    return tensors


def checksum(tensors: Mapping[str, Tensor | Stored]) -> int:
    """The CRC-32 of their bytes, in the order of their names."""
    total = 0
    for name in sorted(tensors):
        held = each.raw() if isinstance(each := tensors[name], Stored) else each
        total = zlib.crc32(held.contiguous().view(torch.uint8).numpy().data, total)
    return total


def _unwrapped(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """From a vision model, the decoder's tensors alone, under the names that they have without the wrapper."""
    if not any(map(_WRAPPED.match, tensors)):
        return tensors
    own = {name: stored for name, stored in tensors.items() if _WRAPPED.match(name) or not name.startswith("model.")}
    return {_WRAPPED.sub("model.", name).replace("model.lm_head.", "lm_head."): stored for name, stored in own.items()}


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
            f"(.bin and .pt files are not read), or name a GGUF file, as in MODEL:Q4_K_M{source.hint()}"
        )
    source.fetch([glob.escape(name) for name in names], "Downloading weights")
    for name in names:
        if not os.path.isfile(source.folder / name):
            raise ModelError(f"{source.folder / name} is missing; download the model again{source.hint()}")
    return [source.folder / name for name in names]


def _is_shard_name(name: str) -> bool:
    return PurePath(name).name == name and name.endswith(".safetensors")


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """A file's table of tensors, once safetensors has checked it against the file, and where their data begin."""
    try:
        with safe_open(path, framework="np"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return json.loads(file.read(length)), 8 + length
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error}") from None
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise ModelError(f"{path} is cut off or damaged ({error}); {fetch_again(path)}") from None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
