"""The `pytorch` backend."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ...errors import BackendError
from ...model.spec import Dtype
from ...options import Progress
from ...reference import drafter as drafter_reference
from ...reference.model import Model
from ...request import Logprobs
from ...weights.base import Weights
from ...weights.drafter import DrafterWeights
from ..base import OPTIONAL_FIELDS, Job, Tokens, Verdict
from ..constraint import Constraint
from ..ngram.proposer import NgramProposer
from ..ngram.table import empty_ngram_table
from ..prefix_cache import PrefixCache, cache_key, slots_that_fit
from ..sampling import Sampler, logprobs
from . import packed, widened
from .drafting import Chains, TreeProposer, packed_drafter
from .openmp import release_workers
from .verifier import Verifier

# Prompt tokens per forward pass. A cancel waits for one pass at most.
_CHUNK = {"cpu": 256, "cuda": 2048}
_SCORED_ROWS = 128  # Each holds a float for every token of the vocabulary.


def working_dtype(stored: Dtype, device: torch.device) -> Dtype:
    """As stored, except for BF16 on a GPU older than Ampere and FP16 on a CPU."""
    if device.type == "cuda":
        kept = stored == "float16" or torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        kept = stored == "bfloat16"
    return stored if kept else "float32"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


class EagerBackend:
    name = "pytorch"
    max_batch = 1
    supports = OPTIONAL_FIELDS

    def __init__(
        self,
        weights: Weights,
        context: int,
        device: torch.device,
        progress: Progress | None = None,
        *,
        speculate: bool = True,
        drafter: DrafterWeights | None = None,
    ) -> None:
        self.ngram_table = empty_ngram_table(weights.spec.vocab, torch.device("cpu")) if speculate else None
        experts = weights.spec.experts
        self.routed = torch.zeros(len(weights.spec.layers), experts.count, dtype=torch.int32) if experts else None
        self.context = context
        self.device = device_name(device)
        self.dtype = working_dtype(weights.spec.dtype, device)
        self._device, dtype = device, getattr(torch, self.dtype)
        # Elsewhere drafts are only counted: checked together, they would round differently and could change the text.
        self._packed = packed.pack(weights, device, context, progress)
        self._model = self._packed or Model(weights, device, dtype, context, progress)
        self.one_pass = self._packed is not None
        slots = slots_that_fit(weights.spec, context, device, dtype)
        self._cache = PrefixCache(weights.spec, context, slots, device, dtype)
        self.drafter: str | None = None
        self._drafter: drafter_reference.Drafter | None = None
        if drafter and self.one_pass and speculate:
            self.use_drafter(drafter)
        if device.type == "cpu":
            release_workers()  # Those that loaded the weights.

    def use_drafter(self, weights: DrafterWeights) -> None:
        if not self.one_pass:
            raise BackendError("Here the pytorch backend checks drafts one at a time, so a drafter would only slow it")
        self._drafter, self.drafter = packed_drafter(weights, self._model.embedding, self.context), weights.name
        self._cache.attach(drafter_reference.cache_shape(weights.spec, self.context))

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        is_long = self._model.spec.is_long
        long = is_long(len(job.prompt))
        cache, cached = self._cache.claim(cache_key(job.prompt, long), job.prefix_cache)
        stops = self._cache.stops(cache)
        sampler, chunk = Sampler(job, self._device), _CHUNK[self._device.type]
        proposer, verifier = self._speculation(job, cache, cached)
        constraint = Constraint(job.grammar, job.max_tokens) if job.grammar else None
        # Tokens that a grammar has settled. They need no step, unless each is to have its log-probability.
        certain = deque(constraint.start() if constraint else ())
        for token in certain:
            sampler.advance(token)
        of_prompt: list[Logprobs] = []
        tokens, done, end = list(job.prompt), cached, len(job.prompt) + job.max_tokens
        with suppress(GeneratorExit):  # A closed job's keys and values are as good as a finished one's.
            while len(tokens) < end and not job.cancelled.is_set():
                if not long and is_long(len(tokens)):  # Every key changes.
                    long, done = True, 0
                if verifier and done >= len(job.prompt) - 1:
                    logits, done = verifier.logits(tokens), len(tokens)
                else:
                    stop = min(done + chunk, len(tokens) - bool(verifier))  # A verifier's first step takes the last.
                    stop = min([stop, *(each for each in stops if each > done)])
                    routed = self.routed if done >= len(job.prompt) else None
                    residual = (
                        verifier.prefill(tokens, stop) if verifier else self._forward(tokens, cache, done, stop, routed)
                    )
                    if stop in stops:
                        self._cache.snapshot(cache, stop)
                    if job.prompt_logprobs is not None and len(tokens) == len(job.prompt):
                        of_prompt += self._score(residual, job.prompt[done + 1 : stop + 1], job)
                    if (done := stop) < len(tokens):
                        continue
                    logits = self._model.logits(residual[-1:])
                logits, sampled = logits[:, : job.vocab], not certain
                if constraint is None:
                    certain.append(sampler.choose(logits[0]))
                elif sampled:
                    certain += sampler.choose_within(logits[0], constraint, first=done == len(job.prompt))
                new = [certain.popleft() for _ in range(len(certain) if job.logprobs is None else 1)]
                tokens += new
                verdicts = [proposer.judge(token) if proposer else Verdict() for token in new]
                verdicts[sampled:] = [each if each.drafted else Verdict(True) for each in verdicts[sampled:]]
                scores = () if job.logprobs is None else logprobs(logits, new, job.logprobs)
                yield Tokens(new, [time.perf_counter()] * len(new), cached, scores, verdicts, of_prompt)
                of_prompt = []
                if new[-1] in job.eos:
                    break
        self._cache.commit(cache, cache_key(tokens[:done], long))
        if verifier:
            verifier.finish(tokens)

    def _speculation(self, job: Job, cache: Tensor, cached: int) -> tuple[NgramProposer | None, Verifier | None]:
        table = self.ngram_table if job.speculate else None
        if self._packed is None:
            return None if table is None else NgramProposer(job, table), None
        own = self._cache.attached(cache)
        chains = (
            Chains(self._drafter, own, job, cached) if self._drafter and own is not None and job.speculate else None
        )
        proposer = None if table is None else TreeProposer(job, table, self._packed.step_tokens, chains)
        return proposer, Verifier(self._packed, cache, cached, proposer, chains)

    def _score(self, residual: Tensor, following: Sequence[int], job: Job) -> list[Logprobs]:
        """The log-probability that each row gives the prompt's next token."""
        scores = []
        for start in range(0, len(following), _SCORED_ROWS):
            chosen = following[start : start + _SCORED_ROWS]
            logits = self._model.logits(residual[start : start + len(chosen)])
            scores += logprobs(logits[:, : job.vocab], chosen, job.prompt_logprobs or 0)
        return scores

    @torch.inference_mode()
    def _forward(self, tokens: Sequence[int], cache: Tensor, start: int, stop: int, routed: Tensor | None) -> Tensor:
        ids = torch.tensor(tokens[start:stop], device=self._device)
        model = widened.Widened(self._model) if widened.pays(self._model, len(ids)) else self._model
        return model.forward(ids, cache, start, routed, None, len(tokens))
