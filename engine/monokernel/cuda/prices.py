"""What more tokens in a step cost with this model on this card, and so what a draft must be expected to gain."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np
from torch import Tensor

from ..backend import Job
from ..drafting import CERTAIN, NOMINAL_PRICE, Price
from ..request import Sampling
from .decoder import Decoder
from .sequence import Sequence

_POSITIONS = (256, 1024, 2000, 2200, 8192, 32_768, 131_072)  # Attention changes its method after 2,048.
_STEPS = 6
# A token that is not drafted now comes with a later step, which gives more than one: so it saves less than a step.
_TOKENS_PER_STEP = 1.25


@dataclass(frozen=True)
class Prices:
    """By position, in steps of one token: the extra time of having several nodes at all, and of each added one."""

    positions: tuple[int, ...] = (0,)
    opening: tuple[float, ...] = (NOMINAL_PRICE.opening / CERTAIN / _TOKENS_PER_STEP,)
    each: tuple[float, ...] = (NOMINAL_PRICE.each / CERTAIN / _TOKENS_PER_STEP,)

    def at(self, position: int, sequences: int) -> Price:
        opening, each = (float(np.interp(position, self.positions, costs)) for costs in (self.opening, self.each))
        if sequences > 1:  # The step has several nodes anyway, and a draft delays every sequence.
            opening, each = 0, each * sequences / (1 + opening + each * (sequences - 1))
        return Price(*(round(cost * _TOKENS_PER_STEP * CERTAIN) for cost in (opening, each)))


def _step_seconds(decoder: Decoder, cache: Tensor, vocab: int, position: int, nodes: int) -> float:
    """The time of a step of this many nodes, by the GPU's clock. Known tokens stand in for drafts that are right.

    They differ, so that they wake different experts.
    """
    job = Job([0] * position + [index % vocab for index in range(_STEPS * nodes)], 1, Sampling(), vocab)
    records = decoder.run([Sequence(job, cache, position, vocab)], nodes)
    return median(later.seconds_since(earlier) for earlier, later in pairwise(records[::nodes]))


def measure_prices(decoder: Decoder, cache: Tensor, vocab: int) -> Prices:
    """Overwrites parts of `cache`."""
    last = cache.shape[-2] - _STEPS * decoder.width
    if last < 0:
        return Prices()
    positions, opening, each = sorted({min(position, last) for position in _POSITIONS}), [], []
    for position in positions:
        one, two, all_ = (_step_seconds(decoder, cache, vocab, position, nodes) for nodes in (1, 2, decoder.width))
        each.append(max(0.01, (all_ - two) / (decoder.width - 2) / one))
        opening.append(max(0.0, two / one - 1 - each[-1]))
    return Prices(tuple(positions), tuple(opening), tuple(each))
