"""All that an estimate needs to know of a model, in one weight format and at one context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from ..model import memory
from ..model.precision import open_formats, quantised_spec, weights_name, widening_note
from ..model.spec import Format, ModelSpec, matrix_bytes
from ..options import WEIGHT_FORMATS


@dataclass(frozen=True)
class Outline:
    """A model that `ModelSpec` can't describe, as counts of values."""

    layers: int
    max_positions: int
    dense: int  # In the layers' matrices that every token reads.
    head: int = 0
    tied: bool = False
    routed_layers: int = 0
    experts: int = 0  # In a routed layer,
    active_experts: int = 0  # those of them that a token takes,
    expert: float = 0  # and the values in each.
    cached: int = 0  # For a position in a layer.
    windows: tuple[int, ...] = ()  # Of each layer that has a KV cache, as in `ModelSpec`.
    layer_format: Format | None = None
    expert_format: Format | None = None
    head_format: Format | None = None


@dataclass(frozen=True)
class Sizes:
    weights: str
    parameters: int
    active_parameters: int
    weight_bytes_per_token: int
    kv_bytes_per_token: int
    state_bytes: int  # Of recurrent layers. A token reads it and writes it.
    layers: int
    routed_layers: int
    attended: tuple[int, ...]  # Positions, for each layer that has a KV cache.
    held_bytes: int  # The weights and one KV cache, which several GPUs would share out.
    working_bytes: int
    widening: str | None = None  # A note, where the weights don't stay as they are stored.


def formats_of(model: ModelSpec | Outline) -> tuple[str, ...]:
    """An outline is never loaded, so it may be pictured in any."""
    return WEIGHT_FORMATS if isinstance(model, Outline) else open_formats(model)


def requantises(model: ModelSpec | Outline, weights: str | None) -> bool:
    """Loading would refuse that, so the sizes are those of the 16-bit release in this format."""
    return weights is not None and weights not in formats_of(model)


def sizes_of(model: ModelSpec | Outline, weights: str | None, context: int) -> Sizes:
    if isinstance(model, ModelSpec):
        stored = replace(model, layer_format=None).with_experts(format=None) if requantises(model, weights) else model
        return _of_spec(quantised_spec(stored, weights), model.parameters, context)
    if format := cast(Format | None, weights):
        experts = "mxfp4" if model.expert_format == "mxfp4" else format
        model = replace(model, layer_format=format, expert_format=experts, head_format="fp8")
    return _of_outline(model, context)


def _of_spec(spec: ModelSpec, parameters: int, context: int) -> Sizes:
    """`parameters` are the model's own: a quantised spec holds a tied head twice."""
    return Sizes(
        weights=weights_name(spec, "float16" if spec.dtype == "float16" else "bfloat16"),
        parameters=parameters,
        active_parameters=spec.parameters_per_token,
        weight_bytes_per_token=spec.weight_bytes_per_token(),
        kv_bytes_per_token=2 * spec.kv_values_per_token(context - 1),
        state_bytes=4 * spec.state_values,
        layers=len(spec.layers),
        routed_layers=sum(layer.experts is not None for layer in spec.layers),
        attended=_attended([each.mixer.window for each in spec.layers if each.mixer.cached_values], context),
        held_bytes=spec.weight_bytes + memory.cache_bytes(spec, context),
        working_bytes=memory.working_bytes(spec),
        widening=widening_note(spec),
    )


def _of_outline(model: Outline, context: int) -> Sizes:
    every, chosen = (round(model.routed_layers * n * model.expert) for n in (model.experts, model.active_experts))
    dense_bytes = matrix_bytes(model.dense, model.layer_format) + matrix_bytes(model.head, model.head_format)
    attended, cache_bytes = _attended(model.windows, context), 2 * model.cached * len(model.windows) * context
    formats = dict.fromkeys(filter(None, [model.layer_format, model.expert_format if model.experts else None]))
    return Sizes(
        weights="+".join(formats) or "bfloat16",
        parameters=model.dense + every + model.head * (1 if model.tied else 2),
        active_parameters=model.dense + chosen + model.head,
        weight_bytes_per_token=dense_bytes + matrix_bytes(chosen, model.expert_format),
        kv_bytes_per_token=2 * model.cached * sum(attended),
        state_bytes=0,
        layers=model.layers,
        routed_layers=model.routed_layers,
        attended=attended,
        held_bytes=dense_bytes + matrix_bytes(every, model.expert_format) + 2 * model.head + cache_bytes,
        working_bytes=memory.prefill_bytes(model.dense // model.layers, routed=bool(model.experts)),
    )


def _attended(windows: Sequence[int], context: int) -> tuple[int, ...]:
    return tuple(min(context, window or context) for window in windows)
