"""All that an estimate needs to know of a model, in one weight format and at one context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import cast

from ..model import memory
from ..model.kv import value_bytes, with_kv
from ..model.placement import Placement, gpu_counts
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
    weight_bytes_per_token: int  # This and the next three count each rank's copy of what several hold.
    saved_bytes_per_token: int  # By quantising.
    kv_bytes_per_token: int
    state_bytes: int  # Of recurrent layers. A token reads it and writes it.
    layers: int
    routed_layers: int
    attended: tuple[int, ...]  # Positions, for each layer that has a KV cache.
    held_bytes: int  # The weights and one KV cache, on all the GPUs together.
    working_bytes: int  # On each GPU.
    exchanges: int  # Between GPUs, that a token waits for.
    widening: str | None = None  # A note, where the weights don't stay as they are stored.


def formats_of(model: ModelSpec | Outline) -> tuple[str, ...]:
    """An outline is never loaded, so it may be pictured in any."""
    return WEIGHT_FORMATS if isinstance(model, Outline) else open_formats(model)


def requantises(model: ModelSpec | Outline, weights: str | None) -> bool:
    """Loading would refuse that, so the sizes are those of the 16-bit release in this format."""
    return weights is not None and weights not in formats_of(model)


def as_run(model: ModelSpec, weights: str | None, kv: str | None = None) -> ModelSpec:
    stored = replace(model, layer_format=None).with_experts(format=None) if requantises(model, weights) else model
    return with_kv(quantised_spec(stored, weights), kv)


def splits_of(model: ModelSpec | Outline, weights: str | None) -> list[int]:
    """The counts of GPUs for which the kernel's own split is known. For others, all is taken to divide evenly."""
    return gpu_counts(as_run(model, weights)) if isinstance(model, ModelSpec) else []


def sizes_of(
    model: ModelSpec | Outline, weights: str | None, context: int, gpus: int = 1, kv: str | None = None
) -> Sizes:
    if isinstance(model, ModelSpec):
        spec = as_run(model, weights, kv)
        whole = _of_spec(spec, model.parameters, context)
        split = (gpus > 1 or spec.lanes) and gpus in gpu_counts(spec)
        return _over_ranks(whole, spec, Placement(gpus), context) if split else whole
    if format := cast(Format | None, weights):
        experts = "mxfp4" if model.expert_format == "mxfp4" else format
        model = replace(model, layer_format=format, expert_format=experts, head_format="fp8")
    return _of_outline(model, context, 1 if kv else 2)


def _of_spec(spec: ModelSpec, parameters: int, context: int) -> Sizes:
    """`parameters` are the model's own: a quantised spec holds a tied head twice."""
    return Sizes(
        weights=weights_name(spec, "float16" if spec.dtype == "float16" else "bfloat16"),
        parameters=parameters,
        active_parameters=spec.parameters_per_token,
        weight_bytes_per_token=spec.weight_bytes_per_token(),
        saved_bytes_per_token=2 * spec.parameters_per_token - spec.weight_bytes_per_token(),
        kv_bytes_per_token=value_bytes(spec) * spec.kv_values_per_token(context - 1),
        state_bytes=4 * spec.state_values,
        layers=len(spec.layers),
        routed_layers=sum(layer.experts is not None for layer in spec.layers),
        attended=_attended([each.mixer.window for each in spec.layers if each.mixer.cached_values], context),
        held_bytes=memory.kernel_bytes(spec, context) - memory.working_bytes(spec),
        working_bytes=memory.working_bytes(spec),
        # Lanes wait only before the LM head, and in any first layers that they sum.
        exchanges=1 + 2 * spec.lanes.delay * spec.lanes.early_sum if spec.lanes else 2 * len(spec.layers),
        widening=widening_note(spec),
    )


def _over_ranks(whole: Sizes, spec: ModelSpec, placement: Placement, context: int) -> Sizes:
    ranks = placement.ranks_for(spec)
    own = _of_spec(replace(placement.rank_spec(spec), vocab=ceil(spec.vocab / ranks)), 0, context)
    return replace(
        whole,
        weight_bytes_per_token=ranks * own.weight_bytes_per_token,
        saved_bytes_per_token=ranks * own.saved_bytes_per_token,
        kv_bytes_per_token=ranks * own.kv_bytes_per_token,
        state_bytes=ranks * own.state_bytes,
        held_bytes=placement.gpus * (placement.card_bytes(spec, context) - own.working_bytes),
        working_bytes=own.working_bytes,
    )


def _of_outline(model: Outline, context: int, kv_bytes: int) -> Sizes:
    every, chosen = (round(model.routed_layers * n * model.expert) for n in (model.experts, model.active_experts))
    dense_bytes = matrix_bytes(model.dense, model.layer_format) + matrix_bytes(model.head, model.head_format)
    attended, cache_bytes = _attended(model.windows, context), kv_bytes * model.cached * len(model.windows) * context
    read_bytes = dense_bytes + matrix_bytes(chosen, model.expert_format)
    formats = dict.fromkeys(filter(None, [model.layer_format, model.expert_format if model.experts else None]))
    return Sizes(
        weights="+".join(formats) or "bfloat16",
        parameters=model.dense + every + model.head * (1 if model.tied else 2),
        active_parameters=model.dense + chosen + model.head,
        weight_bytes_per_token=read_bytes,
        saved_bytes_per_token=2 * (model.dense + chosen + model.head) - read_bytes,
        kv_bytes_per_token=kv_bytes * model.cached * sum(attended),
        state_bytes=0,
        layers=model.layers,
        routed_layers=model.routed_layers,
        attended=attended,
        held_bytes=dense_bytes + matrix_bytes(every, model.expert_format) + 2 * model.head + cache_bytes,
        working_bytes=memory.prefill_bytes(model.dense // model.layers, routed=bool(model.experts)),
        exchanges=2 * model.layers,
    )


def _attended(windows: Sequence[int], context: int) -> tuple[int, ...]:
    return tuple(min(context, window or context) for window in windows)
