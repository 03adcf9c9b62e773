"""Rotary position embedding, from tables."""

import torch
from torch import Tensor

from ..model.spec import ModelSpec, Rope


def rope_table(rope: Rope, context: int, device: torch.device) -> Tensor:
    """[position, pair, (cos, sin)] in FP32, for a text of this length.

    With `query_growth` there is one more pair, which holds the queries' factor and 0.
    """
    own = rope.long_frequencies if rope.is_long(context) else rope.frequencies
    frequencies = torch.tensor(own, dtype=torch.float32, device=device)
    positions = torch.arange(context, dtype=torch.float32, device=device)
    angles = torch.outer(positions, frequencies)
    table = torch.stack([angles.cos(), angles.sin()], -1) * torch.where(frequencies > 0, rope.scale, 1.0)[:, None]
    if not rope.query_growth:
        return table
    growth = 1 + rope.query_growth * (positions // rope.trained).log1p()
    return torch.cat([table, torch.stack([growth, torch.zeros_like(growth)], -1)[:, None]], 1)


def rotate(x: Tensor, rows: Tensor) -> Tensor:
    """[..., token, channel] in FP32, by the tokens' rows of a table."""
    low, high = x.float().chunk(2, -1)
    cos, sin = rows[:, : low.shape[-1]].unbind(-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class RopeTables:
    """Those of all a model's layers."""

    def __init__(self, spec: ModelSpec, context: int, device: torch.device) -> None:
        ropes = spec.ropes
        self._spec, self._places = spec, [ropes.index(layer.rope) if layer.rope else None for layer in spec.layers]
        self.tables = [rope_table(rope, context, device) for rope in ropes]
        self._short = [
            rope_table(rope, rope.trained, device) if rope.is_long(context) else table
            for rope, table in zip(ropes, self.tables, strict=True)
        ]

    def rows(self, positions: slice | list[int] | Tensor, length: int) -> list[Tensor | None]:
        """For each layer, in a text of `length` tokens."""
        rows = [table[positions] for table in (self.tables if self._spec.is_long(length) else self._short)]
        return [None if place is None else rows[place] for place in self._places]
