"""Opens a model's weights, as the kernel holds them if they were published in one of its formats, or else widened."""

from dataclasses import replace
from functools import partial

import torch

from ..errors import ModelError
from ..model.config import Config
from ..model.families import read_spec
from ..model.quant_config import MODELOPT_NVFP4, Scheme, read_scheme
from ..model.spec import ModelSpec
from .arrange import arrange_quantised
from .base import Layer, PartlyQuantised, Weights
from .checkpoint import Checkpoint
from .formats.matrix import Quantised, stack
from .hub import Source
from .names import Names, Projection, Projections
from .quantised_parts import QuantisedParts
from .safetensors_io import FLOATS, Stored, Widened, list_tensors

_GATES_NOTE = "The delta nets' gates, which this checkpoint has in 16 bits, are rounded to FP8 like the rest."


def open_checkpoint(source: Source) -> Weights:
    if (own := source.weights()) is not None:
        return own
    config = Config.read(source.folder / "config.json")
    return open_tensors(source, read_spec(config), read_scheme(config), list_tensors(source))


def open_tensors(source: Source, spec: ModelSpec, scheme: Scheme | None, tensors: dict[str, Stored]) -> Weights:
    if scheme is None and any(name.endswith(".weight_scale_2") for name in tensors):
        scheme = MODELOPT_NVFP4  # Its earlier releases leave no word in config.json.
    if scheme is None:
        return Checkpoint(source, tensors, spec=spec)
    parts = QuantisedParts(scheme, tensors, source.folder)
    names = Names(spec, parts.rest)
    if spec.format == "mxfp4":
        return QuantisedCheckpoint(source, spec, parts, names)
    # A config need not say what was left out, so the tensors have the last word.
    projections = [projection for projection, _ in names.projections()]
    coded = [each for each in projections + _head_and_routers(spec, names) if not parts.is_plain(each)]
    if spec.format and coded == [each for each in projections if not parts.is_plain_gate(each)]:
        if coded != projections and _GATES_NOTE not in source.notes:
            source.notes.append(_GATES_NOTE)
        return QuantisedCheckpoint(source, spec, parts, names)
    plain = replace(spec.with_experts(format=None), layer_format=None, widened_from=scheme.name)
    return _widened(source, plain, parts, coded or projections)


def _head_and_routers(spec: ModelSpec, names: Names) -> list[Projection]:
    head = [] if spec.tied else [Projection(spec.names.head, spec.vocab, spec.hidden)]
    routed = [(index, layer.experts) for index, layer in enumerate(spec.layers) if layer.experts]
    return head + [Projection(names.router(index), experts.count, spec.hidden) for index, experts in routed]


def _widened(source: Source, spec: ModelSpec, parts: QuantisedParts, coded: list[Projection]) -> Checkpoint:
    embedding = parts.rest.get(f"{spec.names.embedding}.weight")
    dtype = embedding.dtype if embedding and embedding.dtype in FLOATS else "F32"
    for projection in coded:
        codes, shape = parts.take(projection), (projection.rows, projection.columns)
        if projection.shape("weight", shape) != shape:
            raise ModelError(
                f"{codes.file}: {codes.key} holds all of a layer's experts, and such a tensor is not widened; "
                "load the BF16 or FP16 release, with --weights to quantise it"
            )
        parts.rest[projection.name("weight")] = Widened.of(codes, shape, dtype, partial(parts.widen, projection))
    return Checkpoint(source, parts.rest, spec=spec)


class QuantisedCheckpoint(PartlyQuantised):
    def __init__(self, source: Source, spec: ModelSpec, parts: QuantisedParts, names: Names) -> None:
        self._parts, self._names = parts, names
        for projection, quantised in names.projections():
            if quantised:
                parts.take(projection)
        super().__init__(Checkpoint(source, parts.rest, names, spec))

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
            field: stack([self._parts.matrix(projection, device, dtype) for projection in stacked])
            for field, stacked in projections.items()
        }
