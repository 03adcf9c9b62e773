"""Divides a card's free memory between the weights and the KV pool, before either is loaded."""

from dataclasses import replace
from math import prod

from ...errors import BackendError
from ...model.budget import default_context
from ...model.memory import cache_bytes, gigabytes
from ...model.placement import Placement
from ...model.spec import ModelSpec
from ...reference.drafter import cache_shape as draft_cache_shape
from .plan import Plan


def divide_memory(model: ModelSpec, plan: Plan, context: int | None, free_bytes: int) -> tuple[int, int]:
    """The context, and the bytes that are left for each rank's pool. `free_bytes` are those of the fullest card.

    It counts as the preflight and the calculator do. Only packed weights' padding and a learned drafter come on top.
    """
    spec, placement = replace(plan.spec, vocab=plan.head.rows), Placement(plan.ranks // plan.card_ranks, plan.ranks)
    extra = plan.card_ranks * max(0, plan.stream_bytes + 2 * spec.vocab * plan.hidden - spec.weight_bytes)
    if plan.drafter:  # Packed, and again in 16 bits as it loads.
        extra += plan.draft_stream_bytes + 2 * plan.drafter.parameters

    def drafter_cache(tokens: int) -> int:
        return 2 * prod(draft_cache_shape(plan.drafter, tokens)) if plan.drafter else 0

    def need(tokens: int) -> int:
        rope = plan.drafter.layer.rope if plan.drafter else None
        tables = 2 * 8 * len(rope.frequencies) * tokens if rope else 0  # The kernel's and prefill's.
        return placement.card_bytes(model, tokens) + extra + plan.card_ranks * drafter_cache(tokens) + tables

    context = context or default_context(spec.max_positions, need, free_bytes)
    cache = plan.card_ranks * (cache_bytes(spec, context) + drafter_cache(context))
    if need(context) > free_bytes:
        fix = "use a shorter --context" if need(1) < free_bytes else "use a smaller model, or free some"
        raise BackendError(
            f"not enough GPU memory: the weights need {gigabytes(need(context) - cache)} and a context of {context:,} "
            f"tokens {gigabytes(cache)}, but {plan.gpu.name} has {gigabytes(free_bytes)} free; {fix}"
        )
    return context, (free_bytes - need(context) + cache) // plan.card_ranks
