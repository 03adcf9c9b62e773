"""The monokernel backend: prefills a prompt, then launches the decode kernel until the answer is whole."""

import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..backend import Job, Progress, Tokens
from ..eager.cache import MAX_SLOTS, PrefixCache
from ..eager.model import cache_shape, rope_table
from ..eager.sampling import logprobs
from ..errors import BackendError
from ..request import Sampling
from ..weights import Weights
from .arguments import IN_PROMPT
from .decoder import CLOCK_WRAP_NS, MOST_STEPS, Decoder, Steps
from .packing import PackedModel
from .plan import Plan
from .prefill import Prefill
from .profile import Profile
from .runtime import CudaRuntime, Runtime

_FED_TOKENS = 4  # The kernel takes this many prompt tokens faster than a prefill would start.
_LOGPROB_STEPS = 32  # Log-probabilities come from logits that a short launch leaves behind.
_PROFILE_STEPS = 8  # The last is traced, once the ring and the caches have settled.
_SPARE_BYTES = 600 << 20  # For prefill's activations and the libraries' workspaces.


class KernelBackend:
    name = "monokernel"

    def __init__(
        self,
        weights: Weights,
        context: int,
        progress: Progress | None = None,
        *,
        speculate: bool = True,
        max_batch: int | None = None,
        runtime: Runtime | None = None,
        tuning: Mapping[str, Any] | None = None,
    ) -> None:
        self.successors, self.max_batch = None, 1
        progress = progress or (lambda stage, done, total: None)
        self.runtime = runtime = runtime or CudaRuntime()
        self.plan = plan = Plan(weights.spec, runtime.gpu, tuning or {})
        self.device, self.dtype, self.context = runtime.gpu.name, plan.dtype, context
        conversations = _conversations(plan, context, runtime.free_bytes())
        self._model = PackedModel(weights, plan, runtime, progress)
        self._rope = rope_table(plan.spec, context, runtime.device)
        progress("Compiling the kernel", 0, 1)
        self.decoder = Decoder(self._model, plan, self._rope, runtime)
        self._traced: Decoder | None = None
        progress("Compiling the kernel", 1, 1)
        self.prefill = Prefill(self._model, self._rope, progress)
        self.cache = PrefixCache(plan.spec, context, conversations, runtime.device, self._model.dtype)

    def profile(self, context: int) -> Profile:
        """Traces one greedy token after about `context` positions. Nothing else may be decoding."""
        self._traced = self._traced or Decoder(self._model, replace(self.plan, traced=True), self._rope, self.runtime)
        count = min(_PROFILE_STEPS, self.context)
        job = Job([0], count, Sampling(), self.plan.spec.vocab)
        cache, _ = self.cache.claim(job.prompt, False)  # Whatever it holds takes as long to read.
        first = max(0, min(context, self.context) - count)
        for _ in self._traced.run(job, Steps(job.prompt, first, count, cache)):
            pass
        self.cache.commit([])
        return self._traced.last_profile()

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        cache, cached = self.cache.claim(job.prompt, job.prefix_cache)
        tokens, held = list(job.prompt), cached  # `held` of the tokens are in the cache.
        end, clock = len(tokens) + job.max_tokens, _Clock()
        try:
            if len(tokens) - held > _FED_TOKENS:
                held += self.prefill.run(tokens[held:-1], cache, held, job.cancelled)
            seen = self._seen(job)
            while len(tokens) < end and not job.cancelled.is_set():
                steps = Steps(tokens[held:], held, min(end - 1 - held, MOST_STEPS), cache, seen)
                with closing(self._launch(job, steps)) as batches:
                    for records, logits in batches:
                        fed = min(len(records), len(tokens) - 1 - held)  # Steps whose next token was already known.
                        ids = _through_eos([token for token, _ in records[fed:]], job.eos)
                        held += fed + len(ids)
                        tokens += ids
                        if not ids:
                            continue
                        times = clock.convert([stamp for _, stamp in records[fed : fed + len(ids)]])
                        scores = (
                            [] if logits is None else logprobs(logits[fed : fed + len(ids)], ids, job.logprobs or 0)
                        )
                        yield Tokens(ids, times, cached, scores)
                        if ids[-1] in job.eos:
                            return
        except BackendError:
            held = cached  # What made the logits NaN may be in the cache too.
            raise
        finally:
            self.cache.commit(tokens[:held])

    def _launch(self, job: Job, steps: Steps) -> Generator[tuple[list[tuple[int, int]], Tensor | None], None, None]:
        if job.logprobs is None:
            with closing(self.decoder.run(job, steps)) as batches:
                yield from ((records, None) for records in batches)
            return
        logits = torch.empty(min(steps.count, _LOGPROB_STEPS), self.plan.spec.vocab, device=self.runtime.device)
        batches = self.decoder.run(job, replace(steps, count=len(logits), logits=logits))
        yield [record for records in batches for record in records], logits[:, : job.vocab]

    def _seen(self, job: Job) -> Tensor | None:
        sampling = job.sampling
        if (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (1, 0, 0):
            return None
        seen = torch.zeros(self.plan.spec.vocab, dtype=torch.int32, device=self.runtime.device)
        return seen.index_fill_(0, torch.tensor(job.prompt, device=seen.device), IN_PROMPT)


class _Clock:
    """Puts the GPU's timestamps on the host's scale, taking the first tokens to have just arrived."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None

    def convert(self, stamps: Sequence[int]) -> list[float]:
        stamp, seconds = self._last or (stamps[0], time.perf_counter() - (stamps[-1] - stamps[0]) % CLOCK_WRAP_NS / 1e9)
        times = [seconds + (later - stamp) % CLOCK_WRAP_NS / 1e9 for later in stamps]
        self._last = stamps[-1], times[-1]
        return times


def _through_eos(ids: list[int], eos: frozenset[int]) -> list[int]:
    return next((ids[: index + 1] for index, token in enumerate(ids) if token in eos), ids)


def _conversations(plan: Plan, context: int, free_bytes: int) -> int:
    """How many KV caches to keep: one, and more while they take at most half of the memory that is left."""
    cache = 2 * prod(cache_shape(plan.spec, context))
    weights = plan.stream_bytes + 2 * plan.spec.vocab * plan.hidden + 4 * plan.layer_values
    left = free_bytes - weights - cache - _SPARE_BYTES
    if left < 0:
        fix = "use a shorter --context" if left + cache > 0 else "use a smaller model, or free some"
        raise BackendError(
            f"not enough GPU memory: the weights need {(weights + _SPARE_BYTES) / 1e9:.1f} GB and a context of "
            f"{context:,} tokens {cache / 1e9:.1f} GB, but {plan.gpu.name} has {free_bytes / 1e9:.1f} GB free; {fix}"
        )
    return min(MAX_SLOTS, 1 + left // 2 // cache)
