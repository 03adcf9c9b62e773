"""One model on one kind of card: its sizes, whether it fits, its speed, and what stands behind that figure."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..backends.ngram.proposer import MAX_STEP_TOKENS
from ..errors import RequestError
from ..gpus import Card
from ..model.memory import gigabytes, remedy
from ..options import ESTIMATE_CONTEXT, MOST_GPUS, WEIGHT_FORMATS
from .costs import EXCHANGE_SECONDS, fit, fixed_seconds, token_seconds
from .measurements import Row, Speculation, read_speculations
from .sizes import Sizes, formats_of, requantises, sizes_of, splits_of
from .subjects import Subject, of_shape

_REQUANTISED = "This checkpoint is quantised already, and nothing is quantised twice: load its 16-bit release."
_FP8_CACHE = "An FP8 KV cache has not been timed: it is taken to be read in half the time."


@dataclass(frozen=True)
class Estimate:
    """Its fields are the keys of `estimate --json`."""

    model: str
    weights: str
    gpu: str
    gpus: int
    context: int
    parameters: int
    active_parameters: int
    weight_bytes_per_token: int
    kv_bytes_per_token: int
    bytes_per_token: int
    needed_bytes: int
    memory_bytes: int
    fits: bool
    would_fit_with: str | None
    peak_bandwidth: float
    bandwidth_limit: float
    fixed_microseconds_per_layer: float
    tokens_per_second: float
    measured_tokens_per_second: float | None
    projection: bool
    not_run: dict[str, str]  # For "model", "gpu" and "gpus": why monokernel does not run it, or never has.
    notes: list[str]
    tokens_per_step: float
    step_cost: float
    kv: str | None


class Calculator:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._counts = rows, Counter(row.gpu for row in rows)
        self.measured_cards = [name for name, _ in self._counts.most_common()]
        self._speculations = [(each, _sizes_in(each)) for each in read_speculations()]
        self._costs = {name: fit(rows, name) for name in self.measured_cards}
        self._knows_experts = any(sizes_of(of_shape(row.shape).model, None, 1).routed_layers for row in rows)

    def estimate(
        self,
        subject: Subject,
        card: Card,
        gpus: int = 1,
        weights: str | None = None,
        context: int | None = None,
        tokens_per_step: float = 1,
        kv: str | None = None,
    ) -> Estimate:
        context = min(ESTIMATE_CONTEXT, subject.model.max_positions) if context is None else context
        _check(subject, gpus, weights, context, tokens_per_step)
        sizes = sizes_of(subject.model, weights, context, gpus, kv)
        read_bytes = sizes.weight_bytes_per_token + sizes.kv_bytes_per_token
        needed, memory = _needed(sizes, gpus), gpus * card.memory_bytes
        costs = self._costs[self._fitted_card(card)]
        refusal = subject.refusal_on(card, weights, gpus, kv)
        fits = needed <= memory and not refusal
        case = (subject.shape, weights, card.name, context, gpus, kv)
        row = next((r for r in self._rows if (r.shape, r.weights, r.gpu, r.context, 1, None) == case), None)
        like = self._likest_speculation(sizes) if tokens_per_step > 1 else None
        row, step_cost = (None, _step_cost(like, tokens_per_step)) if like else (row, 1.0)
        return Estimate(
            model=subject.name,
            weights=sizes.weights,
            gpu=card.name,
            gpus=gpus,
            context=context,
            parameters=sizes.parameters,
            active_parameters=sizes.active_parameters,
            weight_bytes_per_token=sizes.weight_bytes_per_token,
            kv_bytes_per_token=sizes.kv_bytes_per_token,
            bytes_per_token=read_bytes,
            needed_bytes=needed,
            memory_bytes=memory,
            fits=fits,
            would_fit_with=None if fits or refusal else _would_fit_with(subject, card, gpus, weights, context, kv),
            peak_bandwidth=gpus * card.bandwidth,
            bandwidth_limit=tokens_per_step * gpus * card.bandwidth / read_bytes,
            fixed_microseconds_per_layer=1e6 * fixed_seconds(costs, sizes, card, gpus) / sizes.layers,
            tokens_per_second=tokens_per_step / step_cost / token_seconds(costs, sizes, card, gpus),
            measured_tokens_per_second=row.tokens_per_second if row else None,
            projection=row is None,
            not_run=dict(self._not_run(subject, card, refusal)) | _gpus_not_run(subject, sizes, gpus, weights),
            notes=[
                *self._notes(subject, sizes, card, row),
                *([_speculation_note(like, step_cost)] if like else []),
                *([_FP8_CACHE] if kv else []),
                *([_REQUANTISED] if requantises(subject.model, weights) else []),
            ],
            tokens_per_step=tokens_per_step,
            step_cost=step_cost,
            kv=kv,
        )

    def kernel_on(self, card: Card) -> str:
        return "runs" if card.name in self.measured_cards else card.kernel

    def _likest_speculation(self, sizes: Sizes) -> Speculation:
        """Experts matter most, since each draft wakes more of them; then the bytes that a step reads."""

        def distance(other: Sizes) -> tuple[bool, float]:
            ratio = other.weight_bytes_per_token / sizes.weight_bytes_per_token
            return bool(other.routed_layers) != bool(sizes.routed_layers), abs(math.log(ratio))

        return min(self._speculations, key=lambda pair: (distance(pair[1]), -pair[0].tokens_per_step))[0]

    def _fitted_card(self, card: Card) -> str:
        """Whose costs it takes: its own, or those of the card that was measured most."""
        return card.name if card.name in self._costs else self.measured_cards[0]

    def _not_run(self, subject: Subject, card: Card, refusal: str | None) -> Iterator[tuple[str, str]]:
        if subject.obstacle:
            yield "model", subject.obstacle
        if card.kernel == "unsupported":
            yield "gpu", f"The kernel does not run on the {card.name}: it needs an NVIDIA card, Ampere or later."
        elif refusal:
            yield "gpu", f"The kernel can't run this model on the {card.name}: {refusal}."
        elif self.kernel_on(card) == "compiles":
            yield "gpu", f"The kernel compiles for the {card.name}, and has never run on one."

    def _notes(self, subject: Subject, sizes: Sizes, card: Card, row: Row | None) -> Iterator[str]:
        basis = self._fitted_card(card)
        count = self._counts[basis]
        fitted = f"The costs are fitted to {count} measurement{'s' * (count > 1)} on the {basis}"
        yield f"{fitted}." if card.name in self.measured_cards else f"{fitted}, and none on the {card.name}."
        if row:
            yield f"This case is one of them: {row.source}."
        if sizes.routed_layers and not self._knows_experts:
            yield "No model with experts is among them, so the wait for a router's choice is not counted."
        if sizes.widening:
            yield sizes.widening
        if subject.assumption:
            yield subject.assumption


def _sizes_in(case: Speculation) -> Sizes:
    return sizes_of(of_shape(case.shape).model, case.weights, 1)


def _step_cost(like: Speculation, tokens_per_step: float) -> float:
    """Fewer tokens a step than were measured come from fewer drafts, which cost less."""
    return 1 + max(0.0, like.step_cost - 1) * min(1.0, (tokens_per_step - 1) / (like.tokens_per_step - 1))


def _speculation_note(like: Speculation, step_cost: float) -> str:
    case = f"{like.shape}{f' in {like.weights}' if like.weights else ''} on the {like.gpu}"
    return (
        f"A step with drafts is taken to cost {step_cost:.2f} plain ones. "
        f"It cost {like.step_cost:.2f} for {case}, at {like.tokens_per_step:.1f} tokens a step."
    )


def _check(subject: Subject, gpus: int, weights: str | None, context: int, tokens_per_step: float) -> None:
    if not 1 <= tokens_per_step <= MAX_STEP_TOKENS:
        raise RequestError(f"tokens_per_step is {tokens_per_step}; use 1 to {MAX_STEP_TOKENS}", "tokens_per_step")
    if not 1 <= gpus <= MOST_GPUS:
        raise RequestError(f"gpus is {gpus}; use 1 to {MOST_GPUS}", "gpus")
    if not 1 <= context <= subject.model.max_positions:
        raise RequestError(f"context is {context}; this model takes up to {subject.model.max_positions}", "context")
    if weights not in (None, *WEIGHT_FORMATS):
        raise RequestError(f"weights is {weights}; use {' or '.join(WEIGHT_FORMATS)}, or leave it out", "weights")


def _needed(sizes: Sizes, gpus: int) -> int:
    return sizes.held_bytes + gpus * sizes.working_bytes


def _gpus_not_run(subject: Subject, sizes: Sizes, gpus: int, weights: str | None) -> dict[str, str]:
    if gpus == 1:
        return {}
    waits = f"{sizes.exchanges} exchange{'s' * (sizes.exchanges > 1)} a token of {EXCHANGE_SECONDS * 1e6:.0f} µs"
    if gpus in (counts := splits_of(subject.model, weights)):
        return {"gpus": f"The kernel has never run on several GPUs. This follows its split, and assumes {waits}."}
    ours = f"monokernel splits this model over {', '.join(map(str, counts))} GPUs. " if counts else ""
    return {"gpus": f"{ours}For {gpus}, this assumes every matrix split evenly, and {waits}."}


def _would_fit_with(
    subject: Subject, card: Card, gpus: int, weights: str | None, context: int, kv: str | None
) -> str | None:
    def need(format: str | None, tokens: int, count: int = gpus, cache: str | None = kv) -> int:
        return _needed(sizes_of(subject.model, format, tokens, count, cache), count)

    room = gpus * card.memory_bytes
    formats = [format for format in formats_of(subject.model) if not subject.refusal_on(card, format, gpus, kv)]
    fixes = [remedy(need, room, weights, context, formats)]
    if not kv and (halved := need(weights, context, cache="fp8")) <= room:
        fixes.insert(0, f"--kv fp8 ({gigabytes(halved)})")
    # Counts that monokernel does not run are suggested only where none that it runs would do.
    ours = splits_of(subject.model, weights)
    for count in (*ours, *range(max(ours, default=0) + 1, MOST_GPUS + 1)):
        holds = count > gpus and need(weights, context, count) <= count * card.memory_bytes
        if holds and not subject.refusal_on(card, weights, count, kv):
            fixes.append(f"--gpus {count}")
            break
    return " or ".join(filter(None, fixes)) or None
