"""BF16 weights on an x86 CPU, in FBGEMM's layout, where a few rows cost little more than one.

Its products are also batch-invariant, which PyTorch's own are not: a row's result does not depend on the other rows or
on their number. So a step can verify drafts and still give the text of plain decoding.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.features import Feature, features
from ...model.spec import ModelSpec
from ...options import Progress
from ...reference.cache import (
    State,
    as_stored,
    by_layer,
    cache_shape,
    layer_caches,
    recurrent_state,
    stacked_positions,
    stacked_states,
    write_positions,
)
from ...reference.model import Model, Taps, attend_heads, make_heads, mix_positions
from ...reference.rope import RopeTables
from ...weights.base import MATRICES, Layer, Weights
from ..ngram.proposer import MAX_STEP_TOKENS

_MOST_PARAMETERS = 2_000_000_000  # Packing takes about ten seconds for each billion.
_UNVERIFIED = {Feature.LATENT_ATTENTION, Feature.LONG_ROPE, Feature.LANES}  # `step` does not run these.
_FEWEST_ROWS = 3  # FBGEMM adds in another order for one or two.
_LARGEST = torch.finfo(torch.float16).max
_GRAIN = 32_768  # Past this many values PyTorch splits a SiLU between threads, and rounds otherwise at the cuts.


def pack(weights: Weights, device: torch.device, context: int, progress: Progress | None) -> "PackedModel | None":
    """None where it can't be done."""
    with suppress(OverflowError):
        return PackedModel(weights, context, progress) if suits(weights.spec, device) else None
    return None


def suits(spec: ModelSpec, device: torch.device) -> bool:
    quantized = torch.backends.quantized
    fbgemm = device.type == "cpu" and "fbgemm" in quantized.supported_engines and quantized.engine in ("x86", "fbgemm")
    return (
        fbgemm
        and spec.dtype == "bfloat16"
        and spec.experts is None
        and _UNVERIFIED.isdisjoint(features(spec))
        and spec.parameters <= _MOST_PARAMETERS
    )


class PackedMatrix:
    """Stands in for a matrix in `F.linear`, with FP32 inputs. FP16 holds every BF16 weight that matters exactly."""

    dtype = torch.float32

    def __init__(self, matrix: Tensor, invariant: bool = True) -> None:
        """One that is not `invariant` only drafts, so it may be clamped too."""
        low, high = matrix.aminmax()
        if invariant and not -_LARGEST <= float(low) <= float(high) <= _LARGEST:
            raise OverflowError("FBGEMM would silently clamp a weight that is NaN or too large for FP16")
        self._packed = torch.ops.quantized.linear_prepack_fp16(matrix.float(), None)
        self._padded = _padded_counts(matrix.shape[1]) if invariant else {}

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Any = None
    ) -> Any:
        if function is not F.linear:
            return NotImplemented
        x, matrix, *bias = args
        rows = len(x)
        count = matrix._padded.get(rows, rows)
        product = _multiply(x if count == rows else F.pad(x, (0, 0, 0, count - rows)), matrix._packed)[:rows]
        return product + bias[0] if bias and bias[0] is not None else product


def pack_layer(layer: Layer, invariant: bool = True) -> Layer:
    matrices = {name: cast(Tensor, PackedMatrix(getattr(layer, name), invariant)) for name in MATRICES}
    return replace(layer, **matrices, **{name: vector.float() for name, vector in layer.vectors().items()})


def _multiply(x: Tensor, packed: Any) -> Tensor:
    product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, packed)
    return product


@cache
def _padded_counts(columns: int) -> dict[int, int]:
    """For each count of rows in a step, the least that it can be padded to and be rounded as the fewest are.

    FBGEMM picks its code by the count and the instruction set, and promises nothing, so this tries them.
    """
    generator = torch.Generator().manual_seed(0)
    packed = torch.ops.quantized.linear_prepack_fp16(torch.randn(80, columns, generator=generator), None)
    x = torch.randn(MAX_STEP_TOKENS, columns, generator=generator)
    alone = torch.cat([_multiply(F.pad(row[None], (0, 0, 0, _FEWEST_ROWS - 1)), packed)[:1] for row in x])
    alike = [n for n in range(_FEWEST_ROWS, len(x) + 1) if torch.equal(_multiply(x[:n], packed), alone[:n])]
    return {1: _FEWEST_ROWS} | {
        rows: min(n for n in alike if n >= rows) for rows in range(2, max(alike, default=1) + 1)
    }


class Made:
    """What each token of a step would leave in a cache."""

    def __init__(self, spec: ModelSpec, cache: Tensor, count: int) -> None:
        self._own, self._state = stacked_positions(spec, cache), recurrent_state(spec, cache)
        self._new = stacked_positions(spec, cache.new_empty(cache_shape(spec, count)))
        self._states = torch.empty(count, spec.state_values)
        self.layers = by_layer(spec, self._new, stacked_states(spec, self._states))

    def keep(self, row: int, position: int) -> None:
        """Moves the cache past one of the tokens."""
        self._state.copy_(self._states[row])
        for run, own in self._own.items():
            write_positions(own, position, self._new[run][..., row : row + 1, :])


class PackedModel(Model):
    def __init__(self, weights: Weights, context: int, progress: Progress | None = None) -> None:
        self.spec = spec = weights.spec
        device, dtype = torch.device("cpu"), torch.bfloat16
        self.embedding = weights.embedding(device, dtype)
        self.head = cast(Tensor, PackedMatrix(self.embedding if spec.tied else weights.head(device, dtype)))
        self.final_norm = weights.final_norm(device, dtype).float()
        self.ropes = RopeTables(spec, context, device)
        self.layers = []
        for index in range(len(spec.layers)):
            self.layers.append(pack_layer(weights.layer(index, device, dtype)))
            if progress:
                progress("Loading weights", index + 1, len(spec.layers))
        widths = {columns for layer in spec.kinds for _, columns in layer.matrices(spec.hidden).values()}
        # The most tokens in a step that all round as one would alone.
        self.step_tokens = min(max(1, _GRAIN // max(widths)), *(max(_padded_counts(width)) for width in widths))

    def step(self, tokens: Tensor, positions: list[int], cache: Tensor, taps: Taps) -> tuple[Tensor, Made]:
        """The residuals of a token tree in depth-first order, and what each token would leave in the cache.

        Each token is mixed alone, as in a plain step. The order leaves its ancestors' keys and values in `cache` when
        its turn comes. A recurrent state can't be taken back, so each token moves on a copy of its parent's.
        """
        made, caches = Made(self.spec, cache, len(tokens)), layer_caches(self.spec, cache)
        ropes = self.ropes.rows(positions, 0)

        def mix(index: int, layer: Layer, projected: Tensor) -> Tensor:
            spec, own, mine, rope = self.spec.layers[index], caches[index], made.layers[index], ropes[index]
            rows, mixed = torch.split(projected, 1), []
            if isinstance(own, State):
                before = {positions[0]: own}
                for row, at, *parts in zip(rows, positions, *mine, strict=True):
                    before[at + 1] = State(*map(Tensor.copy_, parts, before[at]))
                    mixed.append(mix_positions(spec, layer, row, None, before[at + 1], at))
                return torch.cat(mixed)
            assert isinstance(mine, Tensor)
            assert rope is not None
            queries, pairs = make_heads(spec, layer, projected, rope)
            heads = torch.split(queries.to(cache.dtype), 1, 1), torch.split(mine.copy_(as_stored(pairs, mine)), 1, 2)
            for row, at, query, pair in zip(rows, positions, *heads, strict=True):
                mixed.append(attend_heads(spec, layer, row, query, pair, own, at))
            return torch.cat(mixed).float()

        return self.run_layers(tokens, mix, None, taps), made
