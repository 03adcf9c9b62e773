"""The monokernel backend: prefills each prompt, and adds it to the batch that the decode kernel works on."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch

from ...errors import BackendError
from ...model.memory import cache_bytes, working_bytes
from ...options import DEFAULT_BATCH, Progress
from ...reference.cache import recurrent_state
from ...reference.drafter import cache_shape as draft_cache_shape
from ...request import Sampling
from ...weights.base import Weights
from ...weights.drafter import DrafterWeights
from ..base import OPTIONAL_FIELDS, Job, Tokens
from ..ngram.table import empty_ngram_table
from ..prefix_cache import MAX_SLOTS, PrefixCache, cache_key
from .batch import Batch
from .costs import DraftCosts, measure_costs
from .decoder import Decoder
from .drafter import PackedDrafter
from .kernels import Kernels, compile_in_background
from .packing import PackedModel
from .plan import Plan, multi_token
from .prefill import Prefill, TapReader
from .profile import Profile
from .rope import RopeLayout
from .runtime import CudaRuntime, Runtime
from .self_check import check_against_pytorch
from .sequence import Sequence

_PROFILE_STEPS = 8  # The last is traced, once the ring and the caches have settled.


class KernelBackend:
    name = "monokernel"
    supports = OPTIONAL_FIELDS

    def __init__(
        self,
        weights: Weights,
        context: int,
        progress: Progress | None = None,
        *,
        speculate: bool = True,
        max_batch: int | None = None,
        drafter: DrafterWeights | None = None,
        runtime: Runtime | None = None,
        tuning: Mapping[str, Any] | None = None,
        costs: DraftCosts | None = None,
        check: bool = True,
    ) -> None:
        """The last four are for tests and experiments. `costs` stand in for measured ones."""
        progress = progress or (lambda stage, done, total: None)
        self.runtime = runtime = runtime or CudaRuntime()
        self.plan = plan = Plan(weights.spec, runtime.gpu, tuning or {})
        self.device, self.dtype, self.context = runtime.gpu.name, plan.dtype, context
        self.notes: list[str] = []
        multi_plan = self._plan_multi(drafter if speculate else None) if speculate or max_batch != 1 else plan
        step_tokens = multi_plan.step_tokens
        conversations = _conversations(multi_plan, context, runtime.free_bytes(), min(max_batch or 1, step_tokens))
        self.max_batch = min(max_batch or DEFAULT_BATCH, conversations, step_tokens)
        # Both compile while the weights load.
        single_build = compile_in_background(plan, runtime)
        multi_build = compile_in_background(multi_plan, runtime) if step_tokens > 1 else None

        self._model = model = PackedModel(weights, plan, runtime, progress)
        self._ropes = RopeLayout(plan.spec)
        self._rope = self._ropes.table(context, runtime.device)
        self.cache = PrefixCache(plan.spec, context, conversations, runtime.device, model.dtype)
        self.ngram_table = empty_ngram_table(plan.spec.vocab, runtime.device) if speculate and multi_build else None
        self._drafter: PackedDrafter | None = None
        if drafter and multi_plan.drafter:
            self._take_drafter(drafter, multi_plan)
        self.prefill = Prefill(model, self._rope, runtime, progress, self._drafter.taps if self._drafter else ())

        progress("Compiling the kernel", 0, 1)
        single_build.result()
        self.kernels = kernels = Kernels(model, self._rope, runtime, check)
        progress("Compiling the kernel", 1, 1)
        self.self_check = check_against_pytorch(model, kernels.single, self.prefill, context) if check else None
        kernels.tune(kernels.single)
        kernels.costs = costs or kernels.costs
        self._costs_known = self._costs_given = costs is not None or self.ngram_table is None
        self.batch = Batch(kernels)
        self._traced: Decoder | None = None
        if multi_build:
            kernels.expect(multi_build, multi_plan, self._draft_tensors())
        if kernels.compiling:
            self.notes.append(
                "The multi-token kernel was not cached: until it is built, answers get no drafts or batches."
            )
        else:
            self.finish_loading()
        self.routed = model.routed.zero_() if plan.spec.experts else None
        if self._rope.is_cuda:  # Requests come on another thread, and so perhaps on another stream.
            torch.cuda.current_stream().synchronize()

    @property
    def drafter(self) -> str | None:
        return self._drafter.name if self._drafter else None

    def use_drafter(self, weights: DrafterWeights) -> None:
        """In place of any earlier one. Nothing may be decoding, and earlier conversations leave the prefix cache.

        Where the kernel for it is not cached, answers get no drafts until it is built.
        """
        if self.ngram_table is None:
            raise BackendError("speculation is off, so a drafter would not be used")
        plan = multi_token(self.plan, weights.spec)
        if plan.step_tokens < self.max_batch:
            raise BackendError(f"beside a drafter, {self.device} has no shared memory for a batch of {self.max_batch}")
        build = compile_in_background(plan, self.runtime)
        self._take_drafter(weights, plan)
        if self.prefill.taps != weights.spec.taps:
            self.prefill = Prefill(self._model, self._rope, self.runtime, lambda *_: None, weights.spec.taps)
        self.kernels.expect(build, plan, self._draft_tensors())
        self._costs_known = self._costs_given

    def finish_loading(self) -> None:
        """Waits until decoding is at full speed. Nothing may be decoding."""
        self.kernels.adopt(strict=True)
        self._measure_costs()

    def profile(self, context: int) -> Profile:
        """Traces one greedy token after about `context` positions. Nothing else may be decoding."""
        self._traced = self._traced or Decoder(self._model, replace(self.plan, traced=True), self._rope, self.runtime)
        count = min(_PROFILE_STEPS, self.context)
        first = max(0, min(context, self.context) - count)
        job = Job([0] * (first + 1), count, Sampling(), self.plan.spec.vocab)
        cache, _ = self.cache.claim([0], False)  # Whatever it holds takes as long to read.
        self._traced.run([Sequence(job, cache, first, job.vocab)])
        self.cache.commit(cache, [])
        return self._traced.last_profile()

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        self.batch.pause()
        spec, busy = self.plan.spec, [other.cache for other in self.batch.sequences]
        long_rope = spec.is_long(len(job.prompt))
        cache, cached = self.cache.claim(cache_key(job.prompt, long_rope), job.prefix_cache, busy)
        sequence, read_taps = Sequence(job, cache, cached, spec.vocab), None
        sequence.long_rope, sequence.limit = long_rope, None if long_rope else self._ropes.short_positions or None
        sequence.state = recurrent_state(spec, cache) if spec.state_values else None
        if self._drafter and (draft_cache := self.cache.attached(cache)) is not None:
            read_taps = partial(self._drafter.prefill, job.prompt, draft_cache)
            if job.speculate:
                sequence.draft_cache = draft_cache
                sequence.taps = torch.empty(self._drafter.taps_shape, device=cache.device)
        self.batch.sequences.append(sequence)
        whole = False  # A prefill that is cut short leaves a recurrent state at no position at all.
        try:
            whole = self._prefill(sequence, read_taps)
            while True:
                while tokens := self.batch.wait(sequence):
                    yield tokens
                if sequence.done or job.cancelled.is_set():
                    break
                self._lengthen(sequence)
            if sequence.error:
                raise sequence.error
        finally:
            self.batch.leave(sequence)
            # What made the logits NaN may be in the cache too.
            held = sequence.tokens[: min(cached, sequence.held) if sequence.error else sequence.held]
            exact = sequence.state is None or (whole and sequence.state_is_held and not sequence.error)
            (self.cache.commit if exact else self.cache.share)(cache, cache_key(held, sequence.long_rope))
        if not self.batch.sequences:
            self._measure_costs()

    def _prefill(self, sequence: Sequence, read_taps: TapReader | None) -> bool:
        """All of the prompt that the kernel is not to take itself. Returns whether it came to its end."""
        job, cache, cached, stops = sequence.job, sequence.cache, sequence.held, self.cache.stops(sequence.cache)
        # Only the kernel gives logits, so a prompt that is to be scored goes through that.
        if job.prompt_logprobs is not None or (len(job.prompt) - cached <= self.plan.tuning.fed_tokens and not stops):
            return True
        snapshots = {stop: torch.empty_like(recurrent_state(self.plan.spec, cache)) for stop in stops}
        tokens = job.prompt[cached:-1]
        sequence.held += self.prefill.run(
            tokens, cache, cached, job.cancelled, read_taps, snapshots, sequence.long_rope
        )
        for stop in (stop for stop in stops if stop <= sequence.held):
            self.cache.snapshot(cache, stop, snapshots[stop])
        self.cache.share(cache, cache_key(job.prompt[: sequence.held], sequence.long_rope))
        return sequence.held == cached + len(tokens)

    def _lengthen(self, sequence: Sequence) -> None:
        """The text has outgrown LongRoPE's short table, so every key changes."""
        self.batch.pause()
        self.cache.share(sequence.cache, [])
        tokens, sequence.held, sequence.long_rope, sequence.limit = sequence.tokens[: sequence.held], 0, True, None
        sequence.held = self.prefill.run(tokens, sequence.cache, 0, sequence.job.cancelled, long_rope=True)

    def _plan_multi(self, drafter: DrafterWeights | None) -> Plan:
        try:
            return multi_token(self.plan, drafter.spec if drafter else None)
        except BackendError as error:
            self.notes.append(f"The kernel can't run the drafter: {error}.")
            return multi_token(self.plan)

    def _take_drafter(self, weights: DrafterWeights, plan: Plan) -> None:
        self._drafter = PackedDrafter(weights, self._model, plan, self.context, self.runtime)
        self.cache.attach(self._drafter.cache_shape)

    def _draft_tensors(self) -> dict[str, torch.Tensor]:
        tensors = {} if self.ngram_table is None else {"ngrams": self.ngram_table}
        return tensors | (self._drafter.tensors if self._drafter else {})

    def _measure_costs(self) -> None:
        """Once. It takes a conversation's cache, so a kernel that came late has nominal costs until a pause."""
        if self._costs_known or not self.kernels.multi:
            return
        scratch, _ = self.cache.claim([0], False)
        counted = self._model.routed.clone()
        self.kernels.costs, self._costs_known = measure_costs(self.kernels.multi, scratch, self.plan.spec.vocab), True
        self._model.routed.copy_(counted)
        self.cache.commit(scratch, [])


def _conversations(plan: Plan, context: int, free_bytes: int, batch: int) -> int:
    """How many KV caches to keep: `batch`, and more while they take at most half of the memory that one leaves."""
    cache = cache_bytes(plan.spec, context)
    weights = plan.stream_bytes + 2 * plan.spec.vocab * plan.hidden + working_bytes(plan.spec)
    if plan.drafter:  # Packed, and again in 16 bits as it loads.
        weights += plan.draft_stream_bytes + 2 * plan.drafter.parameters
        cache += 2 * prod(draft_cache_shape(plan.drafter, context))
    left = free_bytes - weights - cache
    if left < (batch - 1) * cache:
        fix = "use a shorter --context" if left + cache > 0 else "use a smaller model, or free some"
        fix += f", or --max-batch {1 + left // cache}" if left >= 0 else ""
        each = f" for each of {batch} requests" if batch > 1 else ""
        raise BackendError(
            f"not enough GPU memory: the weights need {weights / 1e9:.1f} GB and a context of "
            f"{context:,} tokens {cache / 1e9:.1f} GB{each}, but {plan.gpu.name} has {free_bytes / 1e9:.1f} GB free; "
            f"{fix}"
        )
    return max(batch, min(MAX_SLOTS, 1 + left // 2 // cache))
