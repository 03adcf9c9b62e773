"""PyTorch at its fastest: torch.compile, and one CUDA graph for each step, sampling included."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import product
from time import perf_counter

import torch
from torch import Tensor
from torch._dynamo.exc import ShortenTraceback

from ...errors import BackendError
from ...model.features import features
from ...options import Progress
from ...reference.model import Model
from ...request import Sampling
from ...weights.base import Weights
from ..base import Job, Tokens
from ..pytorch.backend import device_name, working_dtype
from ..sampling import logprobs
from .sampler import FAULT, Mode
from .step import Step

_AHEAD = 8  # Steps queued on the GPU before the host looks at one, so that the GPU never waits for Python.
_PREFILL_CHUNK = 2048
_TUNED_LENGTH = 512  # Attention is tuned at the length that it first meets.


class CompiledBackend:
    """On the CPU the same compiled functions run without graphs."""

    name = "compiled"
    max_batch = 1
    ngram_table = None
    routed = None

    # Not inference_mode: the first capture makes tensors that every later capture in the process writes to.
    @torch.no_grad()
    def __init__(self, weights: Weights, context: int, device: torch.device, progress: Progress | None = None) -> None:
        if weights.spec.experts:
            raise BackendError("The compiled backend does not run mixtures of experts; use --backend pytorch")
        if weights.spec.kv_format:
            raise BackendError("The compiled backend has no FP8 cache; leave out --kv, or use --backend pytorch")
        if missing := features(weights.spec):
            raise BackendError(f"The compiled backend lacks {', '.join(missing)}; use --backend pytorch")
        self.context = context
        self.device = device_name(device)
        self.dtype = working_dtype(weights.spec.dtype, device)
        self._device = device
        self._model = Model(weights, device, getattr(torch, self.dtype), context, progress)
        self._step = Step(self._model, context)
        try:
            # The limit counts variants of a function over the whole process, and each model's shape adds some.
            with torch._dynamo.config.patch(recompile_limit=256):
                self._steps = self._prepare(progress or (lambda *_: None))
        except ShortenTraceback as error:
            reason = str(error).strip().partition("\n")[0]
            raise BackendError(
                f"torch.compile needs a C++ compiler, and Triton for a GPU; it failed with {reason}"
            ) from error

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        self._prefill(job)
        mode, first = Mode.of(job.sampling), len(job.prompt) - 1
        ahead = _AHEAD if self._device.type == "cuda" and job.logprobs is None else 1
        with closing(_Outbox(self._step.sampler.token)) as outbox:
            queued = 0
            for done in range(job.max_tokens):
                if job.cancelled.is_set():
                    return
                while queued < min(done + ahead, job.max_tokens):
                    logits = self._run(self._bucket(first + queued + 1), mode)
                    outbox.post()
                    queued += 1
                token, time = outbox.collect()
                if token == FAULT:
                    raise BackendError("The model produced NaN or infinite logits; its weights may be damaged")
                scores = () if job.logprobs is None else logprobs(logits[None, : job.vocab], [token], job.logprobs)
                yield Tokens([token], [time], logprobs=scores)
                if token in job.eos:
                    return

    def _prepare(self, progress: Progress) -> dict[tuple[int, Mode], Callable[[], Tensor]]:
        def rehearse(length: int, mode: Mode) -> None:
            self._step.sampler.start(Job([0], 1, Sampling(), self._model.spec.vocab))
            self._step(length, mode)

        stage = "Compiling with torch.compile (slow the first time)"
        for done, mode in enumerate(Mode):
            progress(stage, done, len(Mode))
            rehearse(self._bucket(min(_TUNED_LENGTH, self.context)), mode)
        progress(stage, len(Mode), len(Mode))

        cases = list(product(reversed(self._step.lengths), Mode))  # Longest first: the others fit in its memory.
        if self._device.type != "cuda":
            return {case: partial(self._step, *case) for case in cases}
        steps, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for case in cases:
                rehearse(*case)  # Anything left to compile or set up can't happen during a capture.
                steps[case] = _capture(partial(self._step, *case), pool)
                progress("Capturing CUDA graphs", len(steps), len(cases))
        torch.cuda.synchronize()
        return steps

    def _bucket(self, positions: int) -> int:
        return next(length for length in self._step.lengths if length >= positions)

    @torch.no_grad()
    def _run(self, length: int, mode: Mode) -> Tensor:
        return self._steps[length, mode]()

    @torch.no_grad()
    def _prefill(self, job: Job) -> None:
        """All of the prompt but its last token, which the first step reads."""
        self._step.sampler.start(job)
        # Attention gives the rest of a bucket no weight, but a NaN left there by an earlier job would still spread.
        self._step.cache[:, :, :, : self._bucket(len(job.prompt) + job.max_tokens)].zero_()
        tokens = torch.tensor(job.prompt, device=self._device)[:-1]
        for start in range(0, len(tokens), _PREFILL_CHUNK):
            if not job.cancelled.is_set():
                self._model.forward(tokens[start : start + _PREFILL_CHUNK], self._step.cache, start)


def _capture(step: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # Another engine may be using the GPU.
    try:
        logits = step()
    finally:
        graph.capture_end()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class _Outbox:
    """Carries each step's token to the host, with the time at which the device had it."""

    def __init__(self, token: Tensor) -> None:
        self._token = token
        self._free = deque(torch.zeros(_AHEAD, 1, dtype=token.dtype, pin_memory=token.is_cuda))
        self._posted: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self._origin: tuple[torch.cuda.Event, float] | None = None

    def post(self) -> None:
        slot = self._free.popleft().copy_(self._token, non_blocking=True)
        event = None
        if self._token.is_cuda:
            event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            event.record()
        self._posted.append((slot, event))

    def collect(self) -> tuple[int, float]:
        slot, event = self._posted.popleft()
        self._free.append(slot)
        if event is None:
            return int(slot), perf_counter()
        event.synchronize()
        origin, time = self._origin = self._origin or (event, perf_counter())
        return int(slot), time + origin.elapsed_time(event) / 1e3

    def close(self) -> None:
        """Wait for the steps that ran ahead, so that the device is idle when the job ends."""
        while self._posted:
            self.collect()
