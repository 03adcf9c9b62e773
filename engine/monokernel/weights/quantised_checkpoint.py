"""Opens a model's weights, as the kernel holds them if they were published in one of its formats, or else widened."""

from dataclasses import replace
from functools import partial

from ..errors import ModelError
from ..model.config import Config
from ..model.families import read_spec
from ..model.quant_config import MODELOPT_NVFP4, Scheme, in_formats, read_scheme
from ..model.spec import ModelSpec
from .base import Weights
from .checkpoint import Checkpoint
from .hub import Source
from .names import Names, Projection
from .quantised_parts import QuantisedParts
from .safetensors_io import FLOATS, Stored, Widened, list_tensors
from .stored_matrices import QuantisedCheckpoint, choose_formats, describe_widened, head_of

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
    others = []
    if scheme.layout != "mxfp4":
        others = [each for each in _head_and_routers(spec, Names(spec, parts.rest)) if not parts.is_plain(each)]
        spec = _as_the_tensors_say(spec, scheme, parts, others)
    names = Names(spec, parts.rest)
    projections = list(names.projections())
    if not others and all(parts.is_plain(each) for each, _ in projections):
        parts.take(next((each for each, held in projections if held), projections[0][0]))  # Which names the mismatch.
    if any(parts.is_plain_gate(each) for each, _ in projections) and _GATES_NOTE not in source.notes:
        source.notes.append(_GATES_NOTE)
    for projection, held in [*projections, *((each, False) for each in others)]:
        coded = held if scheme.layout == "mxfp4" else not parts.is_plain(projection)
        if held and coded:
            parts.take(projection)
        elif held:
            parts.take_plain(projection)
        elif coded:
            _widen(spec, parts, projection)
    rest = Checkpoint(source, parts.rest, names, spec)
    return QuantisedCheckpoint(rest, names, parts) if spec.format else rest


def _as_the_tensors_say(spec: ModelSpec, scheme: Scheme, parts: QuantisedParts, others: list[Projection]) -> ModelSpec:
    """A config need not say what was left out. `others` are the head and the routers, if they are quantised."""
    formats, widened = choose_formats(spec, Names(spec, parts.rest), parts)
    if not (spec := in_formats(spec, formats, scheme.name)).format:
        return replace(spec, partly_widened=None)
    head = parts.format(head_of(spec)) if head_of(spec) in others else None
    widened += [each for each in others if not (head and each == head_of(spec))]
    return replace(spec, head_format=head, partly_widened=describe_widened(widened, parts))


def _head_and_routers(spec: ModelSpec, names: Names) -> list[Projection]:
    routed = [(index, layer.experts) for index, layer in enumerate(spec.layers) if layer.experts]
    routers = [Projection(names.router(index), experts.count, spec.hidden) for index, experts in routed]
    return routers if spec.tied else [head_of(spec), *routers]


def _widen(spec: ModelSpec, parts: QuantisedParts, projection: Projection) -> None:
    """Leaves a stand-in for its plain weights among the rest."""
    embedding = parts.rest.get(f"{spec.names.embedding}.weight")
    dtype = embedding.dtype if embedding and embedding.dtype in FLOATS else "F32"
    codes, shape = parts.take(projection), (projection.rows, projection.columns)
    if projection.shape("weight", shape) != shape:
        raise ModelError(
            f"{codes.file}: {codes.key} holds all of a layer's experts, and such a tensor is not widened; "
            "load the BF16 or FP16 release, with --weights to quantise it"
        )
    parts.rest[projection.name("weight")] = Widened.of(codes, shape, dtype, partial(parts.widen, projection))
