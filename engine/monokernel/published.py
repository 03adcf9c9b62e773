"""Checkpoints that were quantised before they were published."""

from collections.abc import Iterator
from functools import partial
from math import prod

import torch
from torch import Tensor

from .checkpoint import Checkpoint, Shape, Stored, has_bias, list_tensors, projections
from .errors import ModelError
from .families import read_spec
from .files import Config
from .formats import layouts
from .formats.matrix import Quantised, stack
from .formats.schemes import Scheme, read_scheme
from .hub import Source
from .spec import ModelSpec
from .weights import Layer, QuantisedWeights

# Activations and the KV cache stay in 16 bits here, so the scales for quantising them have no use.
_ACTIVATION_SCALES = (".input_scale", ".input_zero_point", ".input_scale_ub", ".activation_scale", ".output_scale")
_UNNEEDED = (*_ACTIVATION_SCALES, ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".weight_shape")


def open_checkpoint(source: Source) -> "Checkpoint | QuantisedCheckpoint":
    config = Config.read(source.folder / "config.json")
    scheme = read_scheme(config)
    return Checkpoint(source) if scheme is None else QuantisedCheckpoint(source, read_spec(config), scheme)


class QuantisedCheckpoint(QuantisedWeights):
    def __init__(self, source: Source, spec: ModelSpec, scheme: Scheme) -> None:
        self._scheme, self._source = scheme, source
        # For all its name, weight_scale_inv multiplies the codes, as weight_scale does.
        tensors = {name.removesuffix("_inv"): stored for name, stored in list_tensors(source).items()}
        tensors = {name: stored for name, stored in tensors.items() if not name.endswith(_UNNEEDED)}
        self._parts: dict[str, Stored] = {}
        for module, shape, biased in _modules(spec):
            self._take(module, shape, tensors)
            self._drop_blanks(module, shape, biased, tensors)
        self._rest = Checkpoint(source, tensors)
        self.spec = self._rest.spec

    def embedding(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._rest.embedding(device, dtype)

    def final_norm(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._rest.final_norm(device, dtype)

    def head(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._rest.head(device, dtype)

    def quantised_layer(
        self, index: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Layer, dict[str, Quantised]]:
        def matrix(module: str, shape: Shape) -> Quantised:
            read = partial(self._read, module, shape, device)
            found = layouts.unpack(self._scheme, read, shape[0], shape[1], dtype)
            if flaw := found.flaw():
                raise ModelError(f"{self._source.folder}: {module} has {flaw}; download the weights again")
            return found

        matrices = {
            field: stack([matrix(module, shape) for module, shape in modules.items()])
            for field, modules in projections(self.spec, index).items()
        }
        return Layer.without_matrices(self._rest.tensors(index, device, dtype)), matrices

    def _read(self, module: str, shape: Shape, device: torch.device, suffix: str) -> Tensor:
        part = layouts.parts(self._scheme, *shape)[suffix]
        return self._parts[f"{module}.{suffix}"].read().to(device, copy=True).reshape(part.shape)

    def _take(self, module: str, shape: Shape, tensors: dict[str, Stored]) -> None:
        """Moves a projection's parts out of `tensors`."""
        plain = tensors.get(f"{module}.weight")
        if plain and plain.dtype in ("BF16", "F16", "F32"):
            raise ModelError(
                f"{plain.file}: {plain.key} is unquantised, but config.json says {self._scheme.name}. "
                "Mixed layers are not supported; load the BF16 or FP16 release, with --weights to quantise it"
            )
        for suffix, part in layouts.parts(self._scheme, *shape).items():
            name = f"{module}.{suffix}"
            if name not in tensors:
                raise ModelError(
                    f"{self._source.folder}: the weights lack {name}, which {self._scheme.name} calls for; "
                    "use the config that came with these weights, or download them again"
                )
            stored = self._parts[name] = tensors.pop(name)
            single = prod(stored.shape) == prod(part.shape) == 1  # Writers give a lone scale any number of axes.
            if stored.dtype not in part.dtypes or not (single or stored.shape == part.shape):
                raise ModelError(
                    f"{stored.file}: {stored.key} is {stored.dtype} {list(stored.shape)}, but config.json's "
                    f"{self._scheme.name} implies {' or '.join(part.dtypes)} {list(part.shape)}; "
                    "use the config that came with these weights"
                )

    def _drop_blanks(self, module: str, shape: Shape, biased: bool, tensors: dict[str, Stored]) -> None:
        """Removes what some writers store although it says nothing. Whatever is left over is refused later."""
        for suffix in ("g_idx", "weight_g_idx"):
            if stored := tensors.pop(f"{module}.{suffix}", None):
                in_order = torch.arange(shape[1]) // (self._scheme.columns or shape[1])
                if not torch.equal(stored.read().long(), in_order):
                    raise ModelError(
                        f"{stored.file}: {stored.key} reorders the groups. Act-order is not supported; "
                        "load the BF16 or FP16 release, with --weights to quantise it"
                    )
        for suffix in ("weight_zero_point",) if biased else ("weight_zero_point", "bias"):
            if (stored := tensors.get(f"{module}.{suffix}")) and not stored.read().float().any():
                del tensors[f"{module}.{suffix}"]


def _modules(spec: ModelSpec) -> Iterator[tuple[str, Shape, bool]]:
    for index in range(spec.layers):
        for field, modules in projections(spec, index).items():
            yield from ((module, shape, has_bias(spec, field)) for module, shape in modules.items())
