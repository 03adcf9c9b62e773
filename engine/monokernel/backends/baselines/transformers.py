"""transformers' own `generate`, on the same weights and with the same sampler as every other backend."""

from collections import deque
from collections.abc import Generator
from importlib.util import find_spec
from queue import SimpleQueue
from threading import Event, Thread
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import BackendError
from ...options import Progress
from ...request import Logprobs
from ...weights.base import Weights
from ..base import Job, Tokens
from ..constraint import Constraint
from ..pytorch.backend import device_name, working_dtype
from ..sampling import Sampler, logprobs
from .transformers_model import build_model

NOT_INSTALLED = "transformers is not installed; run `pip install transformers`"
# Not cuDNN's, which plans anew for each length. That would flatter every speed-up over this baseline.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TransformersBackend:
    name = "transformers"
    max_batch = 1
    ngram_table = None
    routed = None
    supports = frozenset({"grammar", "logit_bias"})

    def __init__(self, model: Any, context: int, device: torch.device) -> None:
        self.context = context
        self.device = device_name(device)
        self.dtype = str(model.dtype).removeprefix("torch.")
        self._device, self._model = device, model

    @classmethod
    def of(cls, weights: Weights, context: int, device: torch.device, progress: Progress | None = None) -> Self:
        if find_spec("transformers") is None:
            raise BackendError(NOT_INSTALLED)
        dtype = getattr(torch, working_dtype(weights.spec.dtype, device))
        return cls(build_model(weights, device, dtype, progress), context, device)

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        run = _Run(job, self._device)
        thread = Thread(target=run.generate, args=(self._model,), name="monokernel-transformers", daemon=True)
        thread.start()
        try:
            while (event := run.events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            run.closed.set()
            thread.join()


class _Run:
    """One call of `generate`, for which this is the logits processor, the stopping criterion and the streamer."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.events: SimpleQueue[Tokens | Exception | None] = SimpleQueue()
        self.closed = Event()
        self._job, self._device = job, device
        self._sampler = Sampler(job, device)
        self._constraint = Constraint(job.grammar, job.max_tokens) if job.grammar else None
        self._certain: deque[int] = deque()  # Chosen already. `generate` takes them one at a time.
        self._token: int | None = None
        self._logprobs: list[Logprobs] = []

    def generate(self, model: Any) -> None:
        try:
            prompt = torch.tensor([self._job.prompt], device=self._device)
            with sdpa_kernel(_ATTENTION):
                model.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    max_new_tokens=self._job.max_tokens,
                    do_sample=False,
                    logits_processor=[self._choose],
                    stopping_criteria=[self._should_stop],
                    streamer=self,
                )
        except Exception as error:
            self.events.put(error)

    def put(self, ids: Tensor) -> None:
        if self._token is not None:  # The first call hands over the prompt.
            self.events.put(Tokens(ids.tolist(), [perf_counter()], logprobs=self._logprobs))

    def end(self) -> None:
        self.events.put(None)

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Makes the sampler's choice the greedy one."""
        self._token = self._next(scores[0])
        if self._job.logprobs is not None:
            self._logprobs = logprobs(scores[:, : self._job.vocab], [self._token], self._job.logprobs)
        scores[0, self._token] = torch.inf
        return scores

    def _next(self, logits: Tensor) -> int:
        if self._constraint is None:
            return self._sampler.choose(logits)
        if self._token is None:
            self._certain += self._constraint.start()
            for token in self._certain:
                self._sampler.advance(token)
        if not self._certain:
            self._certain += self._sampler.choose_within(logits, self._constraint, first=self._token is None)
        return self._certain.popleft()

    def _should_stop(self, ids: Tensor, scores: Tensor, **_: object) -> bool:
        return self._token in self._job.eos or self._job.cancelled.is_set() or self.closed.is_set()
