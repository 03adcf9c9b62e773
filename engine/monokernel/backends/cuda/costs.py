"""What more tokens in a step cost with this model on this card, and so what a draft must be expected to gain."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...reference.cache import context_of
from ..ngram.proposer import CERTAIN, NOMINAL_THRESHOLDS, Thresholds
from .decoder import Decoder
from .timing import STEPS, step_seconds

_POSITIONS = (256, 1024, 2000, 2200, 8192, 32_768, 131_072)  # Attention changes its method after 2,048.
# A token that is not drafted now comes with a later step, which gives more than one: so it saves less than a step.
_TOKENS_PER_STEP, _TOKENS_PER_STEP_WITH_DRAFTER = 1.25, 1.5
_NOMINAL = tuple(gain / CERTAIN / _TOKENS_PER_STEP for gain in NOMINAL_THRESHOLDS)


@dataclass(frozen=True)
class DraftCosts:
    """By position, what each of the Thresholds pays for, in steps of one token."""

    positions: tuple[int, ...] = (0,)
    costs: tuple[tuple[float, ...], ...] = (_NOMINAL,)
    tokens_per_step: float = _TOKENS_PER_STEP

    def at(self, position: int, sequences: int) -> Thresholds:
        opening, each, later = (float(np.interp(position, self.positions, cost)) for cost in np.transpose(self.costs))
        if sequences > 1:  # The step has several nodes anyway, and a draft delays every sequence.
            share = sequences / (1 + opening + each * min(sequences - 1, 3) + later * max(sequences - 4, 0))
            opening, each, later = 0, each * share, later * share
        return Thresholds(*(round(cost * self.tokens_per_step * CERTAIN) for cost in (opening, each, later)))


def measure_costs(decoder: Decoder, caches: list[Tensor], vocab: int) -> DraftCosts:
    """Overwrites parts of `caches`."""
    last = context_of(decoder.plan.spec, caches[0]) - STEPS * decoder.step_tokens
    if last < 0:
        return DraftCosts()
    positions, costs = sorted({min(position, last) for position in _POSITIONS}), []
    for position in positions:
        one, two, four, all_ = (
            step_seconds(decoder, caches, vocab, position, n) for n in (1, 2, 4, decoder.step_tokens)
        )
        each = max(0.01, (four - two) / 2 / one)
        costs.append((max(0.0, two / one - 1 - each), each, max(each, (all_ - four) / 4 / one)))
    return DraftCosts(
        tuple(positions), tuple(costs), _TOKENS_PER_STEP_WITH_DRAFTER if decoder.plan.drafter else _TOKENS_PER_STEP
    )
