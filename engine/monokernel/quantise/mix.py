"""Chooses a model's formats, and the matrices that get a fifth bit."""

from math import prod

from ..model.formats import SUPER_BLOCK, Format, matrix_bytes
from ..model.precision import quantised_spec
from ..model.spec import ModelSpec
from ..weights.int4_store import FIVE_BITS, mixed_spec
from .sensitivity import Divergences

_BUDGET = 0.1  # Of the bytes that a token reads in int4.


def choose_mix(stored: ModelSpec, divergences: Divergences) -> ModelSpec:
    """A bit takes about the same share off any matrix's divergence, so those with the most for each weight go first."""
    shapes = {(index, name): stored.layers[index].matrices(stored.hidden)[name] for index, name in divergences}
    sizes = {matrix: prod(shape) for matrix, shape in shapes.items()}
    # The K types have finer scales in the same bytes, but only in whole blocks.
    base: Format = "int4" if any(columns % SUPER_BLOCK for _, columns in shapes.values()) else "q4_k"
    left, wider = _BUDGET * quantised_spec(stored, "int4").weight_bytes_per_token(), set()
    for matrix in sorted(sizes, key=lambda each: divergences[each] / sizes[each], reverse=True):
        if (cost := matrix_bytes(sizes[matrix], FIVE_BITS[base]) - matrix_bytes(sizes[matrix], base)) <= left:
            left -= cost
            wider.add(matrix)
    return mixed_spec(stored, base, wider)
