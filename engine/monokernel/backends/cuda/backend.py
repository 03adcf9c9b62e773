"""The monokernel backend: prefills each prompt, and adds it to the batch that the decode kernel works on."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ...errors import BackendError
from ...options import DEFAULT_BATCH, Progress
from ...request import Sampling
from ...weights.base import Weights
from ...weights.drafter import DrafterWeights
from ..base import OPTIONAL_FIELDS, Job, Tokens
from ..ngram.table import empty_ngram_table
from ..pool import Pool
from ..prefix_cache import Conversation, Key, PrefixCache, cache_key
from .batch import Batch
from .costs import DraftCosts, measure_costs
from .decoder import Decoder
from .drafter import PackedDrafter
from .kernels import Kernels, compile_in_background
from .memory import confirm_context, divide_memory
from .plan import Plan, multi_token, plan_ranks
from .prefill import Prefill
from .profile import Profile
from .ranks import Ranks
from .rope import RopeLayout
from .runtime import Runtime, open_cards
from .self_check import check_against_pytorch
from .sequence import Sequence
from .turns import PrefillTurns

_PROFILE_STEPS = 8  # The last is traced, once the ring and the caches have settled.
_COSTED_POSITIONS = 4096  # Measuring drafts' costs evicts conversations for these, and takes more only if free.


class KernelBackend:
    name = "monokernel"
    supports = OPTIONAL_FIELDS

    def __init__(
        self,
        weights: Weights,
        context: int | None,
        progress: Progress | None = None,
        *,
        speculate: bool = True,
        max_batch: int | None = None,
        drafter: DrafterWeights | None = None,
        gpus: int = 1,
        ranks: int | None = None,
        runtime: Runtime | list[Runtime] | None = None,
        tuning: Mapping[str, Any] | None = None,
        costs: DraftCosts | None = None,
        check: bool = True,
    ) -> None:
        """Without a `context` it takes the model's own, or all that fits.

        The last four are for tests and experiments. `runtime` stands in for the cards, and `costs` for measured ones.
        """
        progress = progress or (lambda stage, done, total: None)
        cards = runtime if isinstance(runtime, list) else [runtime] if runtime else open_cards(gpus)
        self.runtime = runtime = cards[0]
        self.plan = plan = plan_ranks(weights.spec, [card.gpu for card in cards], ranks, tuning)
        self.device, self.dtype = runtime.gpu.name, plan.dtype
        self.notes: list[str] = []
        multi_plan = self._plan_multi(drafter if speculate else None) if speculate or max_batch != 1 else plan
        step_tokens = multi_plan.step_tokens
        asked = context
        context, room = divide_memory(weights.spec, multi_plan, context, min(card.free_bytes() for card in cards))
        self.max_batch = min(max_batch or DEFAULT_BATCH, step_tokens)
        # Both compile while the weights load.
        single_build = compile_in_background(plan, runtime)
        multi_build = compile_in_background(multi_plan, runtime) if step_tokens > 1 else None

        self.ranks = Ranks(weights, plan, cards, context, progress)
        self.notes += self.ranks.notes
        self._model = model = self.ranks.first.model
        self._ropes = RopeLayout(plan.spec)
        self.ngram_table = empty_ngram_table(plan.spec.vocab, runtime.device) if speculate and multi_build else None
        self._drafter: PackedDrafter | None = None
        if drafter and multi_plan.drafter:
            self._drafter = PackedDrafter(drafter, model, multi_plan, context, runtime)
        self.prefill = Prefill(self.ranks, progress, self._drafter.taps if self._drafter else ())

        progress("Compiling the kernel", 0, 1)
        single_build.result()
        self.kernels = kernels = Kernels(self.ranks, check)
        progress("Compiling the kernel", 1, 1)
        self.self_check = check_against_pytorch(self.ranks, kernels.single, self.prefill) if check else None
        kernels.tune(kernels.single)
        kernels.costs = costs or kernels.costs
        self._costs_known = self._costs_given = costs is not None or self.ngram_table is None
        if (
            not asked
            and (less := confirm_context(multi_plan, context, min(each.free_bytes() for each in cards))) < context
        ):
            context, room = less, 0
        self.context: int = context
        self.batch = Batch(kernels)
        pool = Pool[Conversation](
            plan.spec,
            context,
            self.ranks.devices,
            model.dtype,
            room,
            self.max_batch,
            multi_plan.drafter,
            self.batch.pause,
        )
        self.cache = PrefixCache(plan.spec, pool)
        self._turns = PrefillTurns(self.prefill, self._drafter, self.batch, self.cache)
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
        for card in cards:  # Requests come on another thread, and so perhaps on another stream.
            if card.device.type == "cuda":
                torch.cuda.current_stream(card.device).synchronize()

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
        drafter = PackedDrafter(weights, self._model, plan, self.context, self.runtime)
        self.cache.pool.attach(weights.spec)
        self._drafter = drafter
        if self.prefill.taps != weights.spec.taps:
            self.prefill = Prefill(self.ranks, lambda *_: None, weights.spec.taps)
        self._turns = PrefillTurns(self.prefill, drafter, self.batch, self.cache)
        self.kernels.expect(build, plan, self._draft_tensors())
        self._costs_known = self._costs_given

    def finish_loading(self) -> None:
        """Waits until decoding is at full speed. Nothing may be decoding."""
        self.kernels.adopt(strict=True)
        self._measure_costs()

    def profile(self, context: int) -> Profile:
        """Traces one greedy token after about `context` positions. Nothing else may be decoding."""
        self._traced = self._traced or Decoder(self.ranks, replace(self.plan, traced=True))
        count = min(_PROFILE_STEPS, self.context)
        first = max(0, min(context, self.context) - count)
        job = Job([0] * (first + 1), count, Sampling(), self.plan.spec.vocab)
        with self.cache.scratch(first + count, first + count) as caches:  # Zeros take as long to read as keys.
            self._traced.run([Sequence(job, caches, first, job.vocab)])
        return self._traced.last_profile()

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        long_rope = self.plan.spec.is_long(len(job.prompt))
        with self.cache.claim(cache_key(job.prompt, long_rope), job.prefix_cache) as claim:
            while not (own := self.cache.admit(claim)):
                if job.cancelled.is_set():
                    return
                yield Tokens()
            sequence = self._sequence(job, own, long_rope)
            whole = False  # A prefill that is cut short leaves a recurrent state at no position at all.
            try:
                whole = yield from self._prefill(sequence, own, claim.prompt)
                yield from self._answer(sequence, own)
            finally:
                self.batch.leave(sequence)
                # What made the logits NaN may be in the cache too.
                held = min(claim.cached, sequence.held) if sequence.error else max(sequence.held, len(own.tokens))
                key = cache_key(sequence.tokens[:held], sequence.long_rope)
                if whole and sequence.state_is_held and not sequence.error:
                    self.cache.commit(own, key)
                else:
                    own.tokens = key
        if not self.cache.pool.running:
            self._measure_costs()

    def _sequence(self, job: Job, own: Conversation, long_rope: bool) -> Sequence:
        sequence = Sequence(job, own, own.filled, self.plan.spec.vocab)
        sequence.long_rope, sequence.limit = long_rope, None if long_rope else self._ropes.short_positions or None
        sequence.rewind = self.plan.spec.rewind
        if self._drafter and job.speculate:
            sequence.taps = torch.empty(self._drafter.taps_shape, device=sequence.cache.device)
        return sequence

    def _prefill(self, sequence: Sequence, own: Conversation, key: Key) -> Generator[Tokens, None, bool]:
        """All of the prompt that the kernel is not to take itself. Returns whether it came to its end."""
        job, end = sequence.job, sequence.held
        # Only the kernel gives logits, so a prompt that is to be scored goes through that.
        if job.prompt_logprobs is None and (len(job.prompt) - end > self.plan.tuning.fed_tokens or own.stops):
            end = len(job.prompt) - 1
            yield from self._turns.run(own, job.prompt, key, end, sequence.long_rope, job.cancelled)
        sequence.held, own.coming = own.filled, None
        return sequence.held == end

    def _answer(self, sequence: Sequence, own: Conversation) -> Generator[Tokens, None, None]:
        cancelled = sequence.job.cancelled
        while not cancelled.is_set():
            self.batch.join(sequence)
            while tokens := self.batch.wait(sequence):
                yield tokens
            if sequence.done or cancelled.is_set():
                break
            self.batch.leave(sequence)
            if sequence.held == sequence.limit:
                yield from self._lengthen(sequence, own)
            while not cancelled.is_set() and not self.cache.pool.grow(own, sequence.held + 1):
                yield Tokens()
        if sequence.error:
            raise sequence.error

    def _lengthen(self, sequence: Sequence, own: Conversation) -> Generator[Tokens, None, None]:
        """The text has outgrown LongRoPE's short table, so every key changes."""
        end, key = sequence.held, cache_key(sequence.tokens, True)
        sequence.held, sequence.long_rope, sequence.limit = 0, True, None
        own.tokens, own.filled, own.reached, own.promised = key[:0], 0, 0, end
        yield from self._turns.run(own, sequence.tokens, key, end, True, sequence.job.cancelled)
        sequence.held = own.filled

    def _plan_multi(self, drafter: DrafterWeights | None) -> Plan:
        try:
            return multi_token(self.plan, drafter.spec if drafter else None)
        except BackendError as error:
            self.notes.append(f"The kernel can't run the drafter: {error}.")
            return multi_token(self.plan)

    def _draft_tensors(self) -> dict[str, torch.Tensor]:
        tensors = {} if self.ngram_table is None else {"ngrams": self.ngram_table}
        return tensors | (self._drafter.tensors if self._drafter else {})

    def _measure_costs(self) -> None:
        """Once. It needs the device to itself, so a kernel that came late has nominal costs until a pause."""
        if self._costs_known or not (multi := self.kernels.multi):
            return
        counted = self._model.routed.clone()
        with self.cache.scratch(min(_COSTED_POSITIONS, self.context), self.context) as caches:
            self.kernels.costs, self._costs_known = measure_costs(multi, caches, self.plan.spec.vocab), True
        self._model.routed.copy_(counted)
