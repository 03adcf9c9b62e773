"""The values in one tensor of a GGUF file."""

import gguf
import torch
from torch import Tensor

from ..formats import ggml
from ..formats.matrix import Quantised, slabs, stack
from ..safetensors_io import FLOATS, Stored
from .header import inconsistent


def is_readable(stored: Stored) -> bool:
    """The gguf package has a class for each type that it widens."""
    return stored.dtype in FLOATS or hasattr(gguf.quants, stored.dtype)


def widen(stored: Stored, device: torch.device) -> Tensor:
    """Exact, and so in FP32 where they are quantised. Others are a view of the file."""
    if stored.dtype in FLOATS:
        return stored.read()
    blocks = _blocks(stored)
    values = torch.empty(len(blocks), stored.shape[-1], device=device)
    for rows in slabs(values):
        if format := ggml.TYPES.get(stored.dtype):
            values[rows] = ggml.unpack(format, blocks[rows].to(device)).dequantise(values.dtype)
        else:
            kind = gguf.GGMLQuantizationType[stored.dtype]
            values[rows] = torch.from_numpy(gguf.dequantize(blocks[rows].flatten(1).numpy(), kind))
    if not values.sum().isfinite():
        raise inconsistent(stored.file, f"{stored.key} has a weight that is not a number")
    return values.view(stored.shape)


def unpack(stored: Stored, device: torch.device) -> Quantised:
    """A matrix of one of `ggml.TYPES`."""
    blocks, like = _blocks(stored), torch.empty((), device=device).expand(stored.shape)
    matrix = stack([ggml.unpack(ggml.TYPES[stored.dtype], blocks[rows].to(device)) for rows in slabs(like)])
    if flaw := matrix.flaw():
        raise inconsistent(stored.file, f"{stored.key} has {flaw}")
    return matrix


def _blocks(stored: Stored) -> Tensor:
    """uint8 [rows, blocks, bytes]."""
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored.dtype]]
    return stored.raw().view(-1, stored.shape[-1] // columns, size)
