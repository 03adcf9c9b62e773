"""Divides a device's memory between the model, its KV cache, the corpus and training."""

import os
from dataclasses import dataclass

import torch

from ..errors import BackendError
from ..model.drafter import DrafterSpec
from ..model.memory import gigabytes
from ..model.spec import ModelSpec

_CACHE_SHARE = 0.41  # Of what the weights and training leave. The corpus has the rest.
_FEWEST_SLOTS, _FEWEST_ROWS_A_SLOT = 4, 2


@dataclass(frozen=True)
class Limits:
    """The most that pays on a kind of device."""

    row: int  # Positions in a training row, and so the drafter's window.
    rows: int  # In a training step.
    slots: int
    corpus_tokens: int


LIMITS = {"cuda": Limits(512, 24, 1024, 20_000_000), "cpu": Limits(256, 2, 32, 500_000)}


@dataclass(frozen=True)
class Plan:
    packed: bool  # Whether quantised weights stay so.
    slots: int
    length: int  # Positions in a slot.
    capacity: int  # Steps in the corpus.
    rows: int


def free_bytes(device: torch.device) -> int:
    """Of a host, three quarters of all its memory: what is free says little where files are cached."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def plan_memory(
    model: ModelSpec, drafter: DrafterSpec, shared: int, limits: Limits, free: int, value_bytes: int
) -> Plan:
    row = drafter.layer.attention.window
    length = min(shared + row - row // 16, model.max_positions)
    expanded = model.parameters * value_bytes
    packed = model.format is not None and expanded > free // 2
    weights = model.weight_bytes + _expansion_bytes(model) if packed else expanded

    # Parameters, gradients, momenta, 16-bit copies and the best so far; then a row's activations, and scoring's.
    fixed = 28 * drafter.parameters
    a_row = row * (180 * drafter.hidden + 5 * drafter.vocab + 20 * row) * value_bytes
    rows = max(1, min(limits.rows, (free - weights - fixed) // 4 // a_row))
    left = int(0.95 * (free - weights - fixed - rows * a_row))

    a_token = len(drafter.taps) * (model.hidden + 4) + 32
    cache = model.cached_values * length * value_bytes + 4 * model.state_values
    a_slot = cache + 16 * model.vocab + _FEWEST_ROWS_A_SLOT * row * a_token
    if left < _FEWEST_SLOTS * a_slot:
        need = free - left + _FEWEST_SLOTS * a_slot
        fix = "close other programs" + ("" if model.format else ", or give --weights int4")
        raise BackendError(f"Learning needs {gigabytes(need)} of memory, and {gigabytes(free)} is free; {fix}")
    slots = max(
        _FEWEST_SLOTS, min(limits.slots, round(_CACHE_SHARE * left / (cache + 16 * model.vocab)), left // a_slot)
    )
    slots = slots // 64 * 64 or slots  # Whole tiles of the matrix products.
    tokens = min(limits.corpus_tokens, (left - slots * a_slot) // a_token)
    return Plan(packed, slots, length, _FEWEST_ROWS_A_SLOT * row + tokens // slots, rows)


def _expansion_bytes(model: ModelSpec) -> int:
    """For expanding one layer's matrices, or one group of its experts, with the temporaries."""
    return 6 * model.parameters_per_layer * (4 if model.experts else 1)
