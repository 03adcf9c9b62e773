"""Divides a card's free memory between the weights and the KV pool, before either is loaded."""

from dataclasses import replace
from math import prod

from ...errors import BackendError
from ...model.budget import default_context
from ...model.memory import cache_bytes, gigabytes, widened_bytes
from ...model.placement import Placement
from ...model.spec import ModelSpec
from ...reference.drafter import cache_shape as draft_cache_shape
from .plan import Plan

_PADDING_BYTES = 64 << 20  # Of packed weights, that the reserve in `memory.working_bytes` covers.
_UNALLOCATED_BYTES = 192 << 20  # The part of that reserve which only a request takes.


def divide_memory(model: ModelSpec, plan: Plan, context: int | None, free_bytes: int) -> tuple[int, int]:
    """The context, and the bytes that are left for each rank's pool. `free_bytes` are those of the fullest card.

    It counts as the preflight and the calculator do. Only unusual padding and a learned drafter come on top.
    """
    spec, placement = replace(plan.spec, vocab=plan.head.rows), Placement(plan.ranks // plan.card_ranks, plan.ranks)
    extra = plan.card_ranks * max(
        0, plan.stream_bytes + 2 * spec.vocab * plan.hidden - spec.weight_bytes - _PADDING_BYTES
    )
    if plan.drafter:  # Packed, and again in 16 bits as it loads.
        extra += plan.draft_stream_bytes + 2 * plan.drafter.parameters

    def need(tokens: int) -> int:
        rope = plan.drafter.layer.rope if plan.drafter else None
        tables = 2 * 8 * len(rope.frequencies) * tokens if rope else 0  # The kernel's and prefill's.
        return placement.card_bytes(model, tokens) + extra + plan.card_ranks * _drafter_cache(plan, tokens) + tables

    context = context or default_context(spec.max_positions, need, free_bytes)
    cache = plan.card_ranks * (cache_bytes(spec, context) + _drafter_cache(plan, context))
    if need(context) > free_bytes:
        fix = "use a shorter --context" if need(1) < free_bytes else "use a smaller model, or free some"
        raise BackendError(
            f"not enough GPU memory: the weights need {gigabytes(need(context) - cache)} and a context of {context:,} "
            f"tokens {gigabytes(cache)}, but {plan.gpu.name} has {gigabytes(free_bytes)} free; {fix}"
        )
    return context, (free_bytes - need(context) + cache) // plan.card_ranks


def confirm_context(plan: Plan, context: int, free_bytes: int) -> int:
    """A default context, shortened if loading has taken more than was counted. All but the pool is allocated."""

    def need(tokens: int) -> int:
        cache = cache_bytes(plan.spec, tokens) + _drafter_cache(plan, tokens)
        return plan.card_ranks * cache + widened_bytes(plan.spec, tokens) + _UNALLOCATED_BYTES

    return default_context(context, need, free_bytes)


def _drafter_cache(plan: Plan, tokens: int) -> int:
    return 2 * prod(draft_cache_shape(plan.drafter, tokens)) if plan.drafter else 0
