"""Checkpoints that were quantised before they were published."""

from math import prod

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.config import Config
from ..model.families import read_spec
from ..model.quant_config import Scheme, read_scheme
from ..model.spec import ModelSpec
from .arrange import arrange_quantised
from .base import Layer, PartlyQuantised
from .checkpoint import Checkpoint
from .formats import layouts
from .formats.matrix import Quantised, stack
from .hub import Source
from .names import Names, Projection, Projections
from .safetensors_io import Stored, list_tensors

# Activations and the KV cache stay in 16 bits here, so the scales for quantising them have no use.
_ACTIVATION_SCALES = (".input_scale", ".input_zero_point", ".input_scale_ub", "activation_scale", ".output_scale")
_UNNEEDED = (*_ACTIVATION_SCALES, ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".weight_shape")


def open_checkpoint(source: Source) -> "Checkpoint | QuantisedCheckpoint":
    config = Config.read(source.folder / "config.json")
    scheme = read_scheme(config)
    return Checkpoint(source) if scheme is None else QuantisedCheckpoint(source, read_spec(config), scheme)


class QuantisedCheckpoint(PartlyQuantised):
    def __init__(self, source: Source, spec: ModelSpec, scheme: Scheme) -> None:
        self._scheme, self._folder = scheme, source.folder
        # For all its name, weight_scale_inv multiplies the codes, as weight_scale does.
        tensors = {name.removesuffix("_inv"): stored for name, stored in list_tensors(source).items()}
        tensors = {name: stored for name, stored in tensors.items() if not name.endswith(_UNNEEDED)}
        self._names = Names(spec, tensors)
        self._parts: dict[str, Stored] = {}
        for projection, quantised in self._names.projections():
            if quantised:
                self._take(projection, tensors)
                self._drop_blanks(projection, tensors)
        for layer in range(len(spec.layers)):
            for part in layouts.parts(scheme, 1, 1).keys() - {"weight"}:
                if stored := tensors.get(f"{self._names.router(layer)}.{part}"):
                    raise ModelError(
                        f"{stored.file}: {stored.key} belongs to a quantised router, which is not supported; "
                        "load the BF16 or FP16 release, with --weights to quantise it"
                    )
        super().__init__(Checkpoint(source, tensors, self._names))

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        matrices = self._matrices(self._names.layer(index), device, dtype)
        return arrange_quantised(self.spec, index, self._rest.layer(index, device, dtype), matrices)

    def quantised_expert(
        self, layer: int, index: int, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Quantised]:
        return self._matrices(self._names.expert(layer, index), device, dtype)

    def _matrices(self, projections: Projections, device: torch.device, dtype: torch.dtype) -> dict[str, Quantised]:
        return {
            field: stack([self._matrix(projection, device, dtype) for projection in stacked])
            for field, stacked in projections.items()
        }

    def _matrix(self, projection: Projection, device: torch.device, dtype: torch.dtype) -> Quantised:
        parts = layouts.parts(self._scheme, projection.rows, projection.columns)

        def read(part: str) -> Tensor:
            return projection.read(self._parts, part, device).to(device, copy=True).reshape(parts[part].shape)

        found = layouts.unpack(self._scheme, read, projection.rows, projection.columns, dtype)
        if flaw := found.flaw():
            raise ModelError(f"{self._folder}: {projection.module} has {flaw}; download the weights again")
        return found

    def _take(self, projection: Projection, tensors: dict[str, Stored]) -> None:
        """Moves a projection's parts out of `tensors`."""
        plain = tensors.get(projection.name("weight"))
        if plain and plain.dtype in ("BF16", "F16", "F32"):
            raise ModelError(
                f"{plain.file}: {plain.key} is unquantised, but config.json says {self._scheme.name}. "
                "Mixed layers are not supported; load the BF16 or FP16 release, with --weights to quantise it"
            )
        for suffix, part in layouts.parts(self._scheme, projection.rows, projection.columns).items():
            name, shape = projection.name(suffix), projection.shape(suffix, part.shape)
            if name not in tensors:
                raise ModelError(
                    f"{self._folder}: the weights lack {name}, which {self._scheme.name} calls for; "
                    "use the config that came with these weights, or download them again"
                )
            stored = self._parts[name] = tensors.pop(name)
            single = prod(stored.shape) == prod(shape) == 1  # Writers give a lone scale any number of axes.
            if stored.dtype not in part.dtypes or not (single or stored.shape == shape):
                raise ModelError(
                    f"{stored.file}: {stored.key} is {stored.dtype} {list(stored.shape)}, but config.json's "
                    f"{self._scheme.name} implies {' or '.join(part.dtypes)} {list(shape)}; "
                    "use the config that came with these weights"
                )

    def _drop_blanks(self, projection: Projection, tensors: dict[str, Stored]) -> None:
        """Removes what some writers store although it says nothing. Whatever is left over is refused later."""
        for name in map(projection.name, ("g_idx", "weight_g_idx")):
            if stored := tensors.pop(name, None):
                in_order = torch.arange(projection.columns) // (self._scheme.columns or projection.columns)
                if not torch.equal(stored.read().long(), in_order):
                    raise ModelError(
                        f"{stored.file}: {stored.key} reorders the groups. Act-order is not supported; "
                        "load the BF16 or FP16 release, with --weights to quantise it"
                    )
        blanks = ("weight_zero_point",) if projection.biased else ("weight_zero_point", "bias")
        for name in map(projection.name, blanks):
            if (stored := tensors.get(name)) and not stored.read().float().any():
                del tensors[name]
