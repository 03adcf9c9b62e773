"""The stored tensors of a published checkpoint's quantised projections."""

from collections.abc import Callable
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.formats import Format
from ..model.quant_config import Scheme
from .formats import fp8, layouts
from .formats.matrix import Quantised
from .names import Projection
from .safetensors_io import FLOATS, Stored, Widened

# Activations and the KV cache stay in 16 bits here, so the scales for quantising them have no use.
_ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".input_scale_ub", "activation_scale", ".output_scale")
_UNNEEDED = (*_ACTIVATION_SCALES, ".input_zero_point", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".weight_shape")
_GATES = (".in_proj_a", ".in_proj_b", ".in_proj_ba")


class QuantisedParts:
    """Implements `StoredMatrices`, for the projections that it has taken."""

    def __init__(self, scheme: Scheme, tensors: dict[str, Stored], folder: Path) -> None:
        self._scheme, self._folder = scheme, folder
        self._taken: dict[str, Stored] = {}
        self._unquantised: dict[str, Stored] = {}
        # For all its name, weight_scale_inv multiplies the codes, as weight_scale does.
        named = {name.removesuffix("_inv"): stored for name, stored in tensors.items()}
        self.rest = {name: stored for name, stored in named.items() if not name.endswith(_UNNEEDED)}

    def is_plain(self, projection: Projection) -> bool:
        if (stored := self._plain(projection)) is None:
            return projection.name("weight") in self._unquantised
        return not isinstance(stored, Widened) and projection.name("weight_scale") not in self.rest

    def is_plain_gate(self, projection: Projection) -> bool:
        """A delta net's gates have too few rows for FP8's blocks. Rounded, they keep "qkv" in one format."""
        in_fp8 = self._scheme.format_for(projection.columns) == "fp8"
        return in_fp8 and projection.module.endswith(_GATES) and self.is_plain(projection)

    def format(self, projection: Projection) -> Format | None:
        plain = self.is_plain(projection) and not self.is_plain_gate(projection)
        return None if plain else self._scheme.format_for(projection.columns)

    def widened_type(self, projection: Projection) -> str | None:
        return None if self.is_plain(projection) else self._scheme.name

    def take_plain(self, projection: Projection) -> None:
        """As `take`, for one that `is_plain`."""
        name, shape = projection.name("weight"), projection.shape("weight", (projection.rows, projection.columns))
        stored = self._unquantised[name] = self.rest.pop(name)
        if stored.shape != shape:
            raise ModelError(
                f"{stored.file}: {stored.key} has shape {list(stored.shape)}, but config.json implies {list(shape)}; "
                "use the config that came with these weights"
            )

    def take(self, projection: Projection) -> Stored:
        """Checks its parts, and moves them out of `rest`. Returns its codes."""
        if plain := self._plain(projection):
            raise ModelError(
                f"{plain.file}: {plain.key} is unquantised, but config.json says {self._scheme.name}; "
                "use the config that came with these weights"
            )
        parts = layouts.parts(self._scheme, projection.rows, projection.columns)
        for suffix, part in parts.items():
            name, shape = projection.name(suffix), projection.shape(suffix, part.shape)
            if name not in self.rest:
                raise ModelError(
                    f"{self._folder}: the weights lack {name}, which {self._scheme.name} calls for; "
                    "use the config that came with these weights, or download them again"
                )
            stored = self._taken[name] = self.rest.pop(name)
            single = prod(stored.shape) == prod(shape) == 1  # Writers give a lone scale any number of axes.
            if stored.dtype not in part.dtypes or not (single or stored.shape == shape):
                raise ModelError(
                    f"{stored.file}: {stored.key} is {stored.dtype} {list(stored.shape)}, but config.json's "
                    f"{self._scheme.name} implies {' or '.join(part.dtypes)} {list(shape)}; "
                    "use the config that came with these weights"
                )
        self._drop_blanks(projection)
        return self._taken[projection.name(next(iter(parts)))]

    def matrix(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> Quantised:
        if gate := self._unquantised.get(projection.name("weight")):
            found = fp8.quantise_finely(gate.read().to(device, dtype), torch.ones(projection.columns, device=device))
        else:
            read = self._reader(projection, device)
            found = layouts.unpack(self._scheme, read, projection.rows, projection.columns, dtype)
        if flaw := found.flaw():
            raise self._damaged(projection, flaw)
        return found

    def widen(self, projection: Projection, device: torch.device) -> Tensor:
        if self.is_plain(projection):
            return projection.read(self._unquantised, "weight", device)
        read = self._reader(projection, device)
        values = layouts.unpack_grouped(self._scheme, read, projection.rows, projection.columns).widen()
        if not values.sum().isfinite():
            raise self._damaged(projection, "a scale or a weight that is not a number")
        return values

    def _plain(self, projection: Projection) -> Stored | None:
        stored = self.rest.get(projection.name("weight"))
        return stored if stored and stored.dtype in FLOATS else None

    def _reader(self, projection: Projection, device: torch.device) -> Callable[[str], Tensor]:
        parts = layouts.parts(self._scheme, projection.rows, projection.columns)
        return lambda part: projection.read(self._taken, part, device).to(device, copy=True).reshape(parts[part].shape)

    def _damaged(self, projection: Projection, flaw: str) -> ModelError:
        return ModelError(f"{self._folder}: {projection.module} has {flaw}; download the weights again")

    def _drop_blanks(self, projection: Projection) -> None:
        """Removes what some writers store although it says nothing. Whatever is left over is refused later."""
        for name in map(projection.name, ("g_idx", "weight_g_idx")):
            if stored := self.rest.pop(name, None):
                in_order = torch.arange(projection.columns) // (self._scheme.columns or projection.columns)
                if not torch.equal(stored.read().long(), in_order):
                    raise ModelError(
                        f"{stored.file}: {stored.key} reorders the groups. Act-order is not supported; "
                        "load the BF16 or FP16 release, with --weights to quantise it"
                    )
        blanks = ("weight_zero_point",) if projection.biased else ("weight_zero_point", "bias")
        for name in map(projection.name, blanks):
            if (stored := self.rest.get(name)) and not stored.read().float().any():
                del self.rest[name]
