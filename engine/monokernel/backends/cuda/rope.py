"""The one RoPE table that the kernel and prefill read: all the layers' tables, side by side."""

from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.spec import ModelSpec, Rope
from ...reference.rope import rope_table
from .shapes import round_up


class RopeLayout:
    """With LongRoPE, a row has the tables for a short text, and then those for a long one."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        *starts, self.pairs = accumulate((round_up(_pairs(rope), 2) for rope in spec.ropes), initial=0)
        self._starts = dict(zip(spec.ropes, starts, strict=True))
        self.short_positions = min((rope.trained for rope in spec.ropes if rope.long_frequencies), default=0)

    @property
    def constants(self) -> dict[str, float]:
        """Places are counted in FP32 values."""
        long = self.short_positions > 0
        return {"ropes": len(self._starts), "long_rope": long, "rope_pitch": 2 * self.pairs * (1 + long)}

    @property
    def kernel_starts(self) -> list[int]:
        """By layer, where they differ."""
        starts = [2 * self._starts[layer.rope] if layer.rope else 0 for layer in self._spec.layers]
        return starts if any(starts) else [0]

    def columns(self, rope: Rope) -> slice:
        return slice(self._starts[rope], self._starts[rope] + _pairs(rope))

    def table(self, context: int, device: torch.device) -> Tensor:
        """[position, pair, (cos, sin)]."""
        ropes = [replace(rope, long_frequencies=()) for rope in self._spec.ropes]
        if self.short_positions:
            longer = (rope.long_frequencies or rope.frequencies for rope in self._spec.ropes)
            ropes += [replace(rope, frequencies=own) for rope, own in zip(ropes.copy(), longer, strict=True)]
        tables = [F.pad(rope_table(rope, context, device), (0, 0, 0, _pairs(rope) % 2)) for rope in ropes]
        return torch.cat(tables, 1) if tables else torch.zeros(context, 0, 2, device=device)


def _pairs(rope: Rope) -> int:
    """As `rope_table` gives them."""
    return len(rope.frequencies) + bool(rope.query_growth)
