"""A token's time: its bytes at the datasheet's bandwidth, plus costs that are fitted to measurements."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..backends.cuda.tuning import Tuning
from ..gpus import Card, find_card
from .measurements import Row
from .sizes import Sizes, sizes_of
from .subjects import of_shape

# Exchanges between blocks in a dense layer. A router adds one, and so does attention over a long context.
_HAND_OFFS = 5
# Between GPUs, twice a layer. Assumed, for a fast link: it has never been measured.
EXCHANGE_SECONDS = 5e-6
_PULL = 0.2  # Of a cost toward another card's, beside one measurement's.


class Terms(NamedTuple):
    """How much of each a token has, or the seconds that one of each costs."""

    hand_offs: float
    weights: float  # Seconds at the datasheet's bandwidth, which no card reaches.
    unpacking: float  # Bytes that quantising saves: the narrower the codes, the more arithmetic they take.
    cache: float  # As `weights`.
    routing: float  # Routed layers, whose experts can't be fetched until the router has chosen.


def amounts(sizes: Sizes, card: Card, gpus: int = 1) -> Terms:
    long_layers = sum(positions > Tuning.long_from for positions in sizes.attended)
    return Terms(
        hand_offs=_HAND_OFFS * sizes.layers + sizes.routed_layers + long_layers,
        weights=sizes.weight_bytes_per_token / card.bandwidth / gpus,
        unpacking=sizes.saved_bytes_per_token / gpus,
        cache=(sizes.kv_bytes_per_token + 2 * sizes.state_bytes) / card.bandwidth / gpus,
        routing=sizes.routed_layers,
    )


def fixed_seconds(costs: Terms, sizes: Sizes, card: Card, gpus: int = 1) -> float:
    """What more bandwidth would not shorten, were the weights unquantised."""
    terms, exchanges = amounts(sizes, card), sizes.exchanges * (gpus > 1)
    return costs.hand_offs * terms.hand_offs + costs.routing * terms.routing + EXCHANGE_SECONDS * exchanges


def token_seconds(costs: Terms, sizes: Sizes, card: Card, gpus: int = 1) -> float:
    terms = amounts(sizes, card, gpus)
    reading = (1 + costs.weights) * terms.weights + (1 + costs.cache) * terms.cache
    return reading + costs.unpacking * terms.unpacking + fixed_seconds(costs, sizes, card, gpus)


def fit(rows: Sequence[Row], gpu: str) -> Terms:
    """One card's costs, by least squares on the relative error. None is negative, so no estimate passes the limit.

    They are drawn toward those of the card that was measured most, which settles any that its own rows don't show.
    """
    terms = [amounts(*_setting(row)) for row in rows]
    rates = np.array([row.tokens_per_second for row in rows])
    shares = np.array(terms) * rates[:, None]
    unexplained = 1 - np.array([each.weights + each.cache for each in terms]) * rates
    scales = np.where(shares.any(axis=0), shares.max(axis=0), 1)
    own = [row.gpu == gpu for row in rows]
    matrix, target = shares[own] / scales, unexplained[own]
    if gpu != (most_measured := Counter(row.gpu for row in rows).most_common(1)[0][0]):
        matrix = np.vstack([matrix, _PULL * np.eye(len(scales))])
        target = np.append(target, _PULL * scales * fit(rows, most_measured))
    return Terms(*map(float, _non_negative(matrix, target) / scales))


def left_out_errors(rows: Sequence[Row], group: Callable[[Row], Hashable]) -> list[float]:
    """Each row's estimate over its measurement, less one, from a fit to the rows of the other groups."""
    return [error_of(fit([other for other in rows if group(other) != group(row)], row.gpu), row) for row in rows]


def error_of(costs: Terms, row: Row) -> float:
    return 1 / token_seconds(costs, *_setting(row)) / row.tokens_per_second - 1


def _setting(row: Row) -> tuple[Sizes, Card]:
    return sizes_of(of_shape(row.shape).model, row.weights, row.context), find_card(row.gpu)


def _non_negative(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """There are few enough columns to try every subset. Of fits that are as good, the fewest and first columns win."""
    count = matrix.shape[1]
    fits = [np.zeros(count)]
    for size in range(1, count + 1):
        for columns in map(list, combinations(range(count), size)):
            solution = np.zeros(count)
            solution[columns] = np.linalg.lstsq(matrix[:, columns], target)[0]
            if solution.min() >= 0:
                fits.append(solution)
    return min(fits, key=lambda solution: round(float(np.linalg.norm(matrix @ solution - target)), 9))
