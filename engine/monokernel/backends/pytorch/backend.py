"""The `pytorch` backend."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ...errors import BackendError
from ...model.budget import default_context, host_bytes
from ...model.memory import cache_bytes, context_bytes, working_bytes
from ...model.spec import Dtype, ModelSpec
from ...options import Progress
from ...reference import drafter as drafter_reference
from ...reference.model import Model
from ...request import Logprobs
from ...weights.base import Weights
from ...weights.drafter import DrafterWeights
from ..base import OPTIONAL_FIELDS, Job, Tokens, Verdict
from ..constraint import Constraint
from ..ngram.proposer import MAX_STEP_TOKENS, NgramProposer
from ..ngram.table import empty_ngram_table
from ..pool import Pool
from ..prefix_cache import Conversation, PrefixCache, cache_key
from ..sampling import Sampler, logprobs
from . import packed, widened
from .drafting import Chains, TreeProposer, packed_drafter
from .openmp import release_workers
from .verifier import Verifier

# Prompt tokens per forward pass. A cancel waits for one pass at most.
_CHUNK = {"cpu": 256, "cuda": 2048}
_SCORED_ROWS = 128  # Each holds a float for every token of the vocabulary.
_USUAL_HOST_BYTES = 16 << 30  # Taken for a machine that does not say.


def working_dtype(stored: Dtype, device: torch.device) -> Dtype:
    """As stored, except for BF16 on a GPU older than Ampere and FP16 on a CPU."""
    if device.type == "cuda":
        kept = stored == "float16" or torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        kept = stored == "bfloat16"
    return stored if kept else "float32"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _room(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> int:
    """Bytes for the pool: what the weights will leave of a GPU, or half of what they will of the host."""
    weights = spec.parameters * dtype.itemsize
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] - weights - working_bytes(spec)
    return ((host_bytes(swap=False) or _USUAL_HOST_BYTES) - weights) // 2


class EagerBackend:
    name = "pytorch"
    max_batch = 1
    supports = OPTIONAL_FIELDS

    def __init__(
        self,
        weights: Weights,
        context: int | None,
        device: torch.device,
        progress: Progress | None = None,
        *,
        speculate: bool = True,
        drafter: DrafterWeights | None = None,
    ) -> None:
        """Without a `context` it takes the model's own, or all that fits."""
        self.ngram_table = empty_ngram_table(weights.spec.vocab, torch.device("cpu")) if speculate else None
        experts = weights.spec.experts
        self.routed = torch.zeros(len(weights.spec.layers), experts.count, dtype=torch.int32) if experts else None
        self.device = device_name(device)
        self.dtype = working_dtype(weights.spec.dtype, device)
        self._device = device
        dtype: torch.dtype = getattr(torch, self.dtype)
        spec, room = weights.spec, _room(weights.spec, device, dtype)

        def need(tokens: int) -> int:
            return cache_bytes(spec, tokens) * dtype.itemsize // 2 + context_bytes(spec, tokens)

        self.context = context = context or default_context(spec.max_positions, need, room)
        # Elsewhere drafts are only counted: checked together, they would round differently and could change the text.
        self._packed = packed.pack(weights, device, context, progress)
        self._model = self._packed or Model(weights, device, dtype, context, progress)
        self.one_pass = self._packed is not None
        self._cache = PrefixCache(spec, Pool(spec, context, [device], dtype, room - context_bytes(spec, context)))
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
        self._cache.pool.attach(weights.spec)

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        key = cache_key(job.prompt, self._model.spec.is_long(len(job.prompt)))
        with self._cache.claim(key, job.prefix_cache) as claim:
            while not (own := self._cache.admit(claim)):
                yield Tokens()
            yield from self._decode(job, own)

    def _decode(self, job: Job, own: Conversation) -> Generator[Tokens, None, None]:
        is_long, cached, stops = self._model.spec.is_long, own.filled, own.stops
        long, sampler, chunk = is_long(len(job.prompt)), Sampler(job, self._device), _CHUNK[self._device.type]
        proposer, verifier, chains = self._speculation(job, own)
        own.coming = None  # It runs one job at a time, so none will wait for this one's prefill.
        constraint = Constraint(job.grammar, job.max_tokens) if job.grammar else None
        # Tokens that a grammar has settled. They need no step, unless each is to have its log-probability.
        certain = deque(constraint.start() if constraint else ())
        for token in certain:
            sampler.advance(token)
        of_prompt: list[Logprobs] = []
        tokens, done, end = list(job.prompt), cached, len(job.prompt) + job.max_tokens
        followed = own.caches[0]
        with suppress(GeneratorExit):  # A closed job's keys and values are as good as a finished one's.
            while len(tokens) < end and not job.cancelled.is_set():
                if not long and is_long(len(tokens)):  # Every key changes.
                    long, done, own.tokens, own.reached = True, 0, own.tokens[:0], 0
                own.filled = done
                while not self._cache.pool.grow(own, min(end, len(tokens) + MAX_STEP_TOKENS)):
                    yield Tokens()
                if (cache := own.caches[0]) is not followed:
                    followed = self._follow(own, verifier, chains)
                if verifier and done >= len(job.prompt) - 1:
                    own.reached = max(own.reached, len(tokens))
                    logits, done = verifier.logits(tokens), len(tokens)
                else:
                    stop = min(done + chunk, len(tokens) - bool(verifier))  # A verifier's first step takes the last.
                    stop = min([stop, *(each for each in stops if each > done)])
                    own.reached, is_whole_chunk = max(own.reached, stop), stop == done + chunk
                    routed = self.routed if done >= len(job.prompt) else None
                    residual = (
                        verifier.prefill(tokens, stop) if verifier else self._forward(tokens, cache, done, stop, routed)
                    )
                    if stop in stops:
                        self._cache.snapshot_space(own, stop)[0].copy_(own.states[0])
                    if 0 < own.fork <= stop:
                        own.filled = stop
                        self._cache.share(own, cache_key(tokens[:stop], long))
                    if job.prompt_logprobs is not None and len(tokens) == len(job.prompt):
                        of_prompt += self._score(residual, job.prompt[done + 1 : stop + 1], job)
                    if (done := stop) < len(tokens):
                        if is_whole_chunk and done < len(job.prompt) - 1:
                            yield Tokens(prefilled=done)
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
        self._cache.commit(own, cache_key(tokens[:done], long))
        if verifier:
            verifier.finish(tokens)

    def _speculation(self, job: Job, own: Conversation) -> tuple[NgramProposer | None, Verifier | None, Chains | None]:
        table = self.ngram_table if job.speculate else None
        if self._packed is None:
            return None if table is None else NgramProposer(job, table), None, None
        chains = None
        if self._drafter and own.attached is not None and job.speculate:
            chains = Chains(self._drafter, own.attached, job, own.filled)
        proposer = None if table is None else TreeProposer(job, table, self._packed.step_tokens, chains)
        return proposer, Verifier(self._packed, own.caches[0], own.filled, proposer, chains), chains

    @staticmethod
    def _follow(own: Conversation, verifier: Verifier | None, chains: Chains | None) -> Tensor:
        """The conversation's caches have moved."""
        if verifier:
            verifier.move(own.caches[0])
        if chains and own.attached is not None:
            chains.cache = own.attached
        return own.caches[0]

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
