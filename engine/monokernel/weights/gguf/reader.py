"""Reads a GGUF file's header with the gguf package."""

import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from ...errors import ModelError
from ...model.config import Config, fetch_again
from ..safetensors_io import Stored, refuse_lfs_pointer
from .header import Header, inconsistent

_MOST_ENTRIES = 1 << 23  # In an array. The longest, a vocabulary's merges, have under a million.
_MOST_AXES = 4
_LENGTH = struct.Struct("<Q")


def read_header(file: Path, start: Path | None = None) -> Header:
    """`start` holds the file's first bytes, where it is not here yet. If they are too few, raises EOFError."""
    try:
        reader = _Reader(start or file)
        values = {key: reader.value(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise ModelError(f"{file} can't be read: {error.strerror}") from None
    except (EOFError, ValueError, KeyError, OverflowError) as error:
        if start and isinstance(error, EOFError):
            raise
        refuse_lfs_pointer(start or file)
        raise ModelError(f"{file} is cut off, damaged or not GGUF ({str(error)[:200]}); {fetch_again(file)}") from None
    return Header(file, Config(values, str(file)), {stored.key: stored for stored in _tensors(file, reader)})


def _tensors(file: Path, reader: "_Reader") -> Iterator[Stored]:
    """llama.cpp too requires that each begins where the one before ends, which shows up a wrong type or shape."""
    end, seen = 0, set()
    for field in reader.tensor_fields:
        name, axes, (code,), (offset,) = field.name[:200], *(part.tolist() for part in field.parts[3:])
        if code not in GGML_QUANT_SIZES:
            raise ModelError(f"{file}: {name} has ggml type {code}, which is not read; use another, such as Q4_K_M")
        block, block_bytes = GGML_QUANT_SIZES[code]
        kind = GGMLQuantizationType(code).name
        if not 0 < len(axes) <= _MOST_AXES or not all(axes) or axes[0] % block:
            raise inconsistent(file, f"{name} has the shape {axes[::-1][:8]}, which {kind} can't hold")
        if name in seen or offset != end + -end % int(reader.alignment):
            raise inconsistent(file, f"{name} is listed twice, or does not begin where the tensor before it ends")
        size = prod(axes) // block * block_bytes
        end = offset + size
        seen.add(name)
        yield Stored(file, name, tuple(axes[::-1]), kind, int(reader.data_offset) + offset, size)


class _Reader(GGUFReader):
    """The package makes NumPy arrays for each token of a vocabulary, which is slow, and it trusts every length."""

    def __init__(self, path: Path) -> None:
        self.tensor_fields: list[ReaderField] = []
        super().__init__(path)

    @staticmethod
    def value(field: ReaderField) -> Any:
        return field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order == "S":
            raise ValueError("it is big-endian, and only little-endian files are read")
        self._check_reaches(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = GGUFValueType(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
        if kind == GGUFValueType.ARRAY or count > _MOST_ENTRIES:
            raise ValueError("an array is nested, or far too long")
        if kind == GGUFValueType.STRING:
            entries, end = self._strings(orig_offs + 12, count)
        else:
            entries = self._get(orig_offs + 12, self.gguf_scalar_to_np[kind], count)
            end = orig_offs + 12 + entries.nbytes
        return end - orig_offs, [entries], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        data, strings = self.data.data, []
        for _ in range(count):
            self._check_reaches(start := offset + _LENGTH.size)
            self._check_reaches(offset := start + _LENGTH.unpack_from(data, offset)[0])
            strings.append(str(data[start:offset], "utf-8"))
        return np.array(strings, object), offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Their data may be cut off, or not downloaded yet."""
        self.tensor_fields = fields

    def _check_reaches(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError("it ends within its header")
