"""Times one engine, by the host's clock, as `Engine.stream` delivers tokens."""

import random
from dataclasses import dataclass, replace
from statistics import fmean, median
from time import perf_counter

import torch

from ..backend import Progress
from ..engine import Engine
from ..errors import BackendError
from ..request import Request, Sampling
from .memory import peak_memory


@dataclass(frozen=True)
class Workload:
    context: int = 128  # Prompt tokens.
    tokens: int = 512
    runs: int = 5
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        Request([0], **vars(self.sampling))  # Refuses a bad option before any model is loaded.

    def request(self, vocab: int) -> Request:
        """Every sampling option is set, so that a model's own defaults can't change what is measured."""
        prompt = random.Random(0).choices(range(vocab), k=self.context)
        return Request(prompt, max_tokens=self.tokens, ignore_eos=True, prefix_cache=False, **vars(self.sampling))

    def shortened(self, tokens: int, runs: int) -> "Workload":
        return replace(self, tokens=min(self.tokens, tokens), runs=min(self.runs, runs))


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    first_token_ms: float


@dataclass(frozen=True)
class Measurement:
    """Its fields are the keys of `bench --json`."""

    model: str
    real_weights: bool
    weights: str
    backend: str
    device: str
    note: str | None
    context: int
    tokens: int
    sampling: Sampling
    tokens_per_second: float
    first_token_ms: float
    bytes_per_token: float
    bytes_per_second: float
    peak_bandwidth: float | None
    bandwidth_share: float | None
    peak_memory_bytes: int | None
    runs: tuple[Run, ...]


def measure(engine: Engine, workload: Workload, progress: Progress) -> Measurement:
    info = engine.info
    request = workload.request(info.vocab)
    stage = f"Timing {info.backend}"
    runs = []
    for done in range(workload.runs + 1):
        progress(stage, done, workload.runs + 1)
        runs.append(time_run(engine, request))
    progress(stage, workload.runs + 1, workload.runs + 1)
    del runs[0]  # The warm-up.

    rate = median(run.tokens_per_second for run in runs)
    timed_positions = range(workload.context, workload.context + workload.tokens - 1)
    kv_values = fmean(map(engine._spec.kv_values_per_token, timed_positions))
    bytes_per_token = info.weight_bytes_per_token + kv_values * getattr(torch, info.dtype).itemsize
    return Measurement(
        model=info.model,
        real_weights=info.real_weights,
        weights=info.weights,
        backend=info.backend,
        device=info.device,
        note=info.note,
        context=workload.context,
        tokens=workload.tokens,
        sampling=workload.sampling,
        tokens_per_second=rate,
        first_token_ms=median(run.first_token_ms for run in runs),
        bytes_per_token=bytes_per_token,
        bytes_per_second=bytes_per_token * rate,
        peak_bandwidth=info.peak_bandwidth,
        bandwidth_share=bytes_per_token * rate / info.peak_bandwidth if info.peak_bandwidth else None,
        peak_memory_bytes=peak_memory(),
        runs=tuple(runs),
    )


def time_run(engine: Engine, request: Request) -> Run:
    start = perf_counter()
    with engine.stream(request) as stream:
        arrivals = [(perf_counter(), delta.times) for delta in stream if delta.token_ids]
    count = sum(len(times) for _, times in arrivals)
    if count != request.max_tokens:
        raise BackendError(f"A run ended after {count} of its {request.max_tokens} tokens")
    (first, times), (last, _) = arrivals[0], arrivals[-1]
    # Tokens that arrived together with the first took time too, which only the device's clock saw.
    seconds = last - first + times[-1] - times[0]
    return Run((count - 1) / seconds, (first - start) * 1e3)
