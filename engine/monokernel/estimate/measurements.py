"""The measured speeds that the estimate is fitted to: the plain cases among the GPU figures."""

from dataclasses import dataclass

from ..model.presets import SHAPES
from .figures import Figures, read_figures


@dataclass(frozen=True)
class Row:
    """One request on one GPU, greedy, without speculation."""

    shape: str
    weights: str | None  # As given to --weights.
    gpu: str
    context: int  # The mean over the timed tokens.
    tokens_per_second: float
    source: str


@dataclass(frozen=True)
class Speculation:
    """A measured case in which most steps had drafts."""

    shape: str
    weights: str | None
    gpu: str
    tokens_per_step: float
    step_cost: float  # In plain steps.


def read_speculations() -> list[Speculation]:
    return [
        Speculation(c.shape, c.weights, card, per_step, per_step / found["speedup"])
        for card, cases in read_figures().items()
        for c, found in cases.items()
        if c.workload and (per_step := found.get("tokens_per_step", 1)) >= 2
    ]


def read_rows() -> list[Row]:
    return rows_of(read_figures())


def rows_of(figures: Figures) -> list[Row]:
    return [
        Row(c.shape, c.weights, card, c.context + c.tokens // 2, float(found["tokens_per_second"]), found["source"])
        for card, cases in figures.items()
        for c, found in cases.items()
        if c.plain and "tokens_per_second" in found and not SHAPES[c.shape].lanes  # Those run as ranks.
    ]
