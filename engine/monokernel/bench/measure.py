"""The plain benchmark: one request or a batch, without speculation, against the memory's bandwidth."""

import random
from dataclasses import dataclass, replace
from statistics import fmean, median

import torch

from ..backends.select import weight_bytes_per_token
from ..errors import BackendError
from ..options import Progress
from ..request import Request, Sampling
from ..runtime.engine import Engine
from ..runtime.internals import loaded_model
from .memory import peak_memory
from .routing import Routing
from .setup import Setup, setup_fields
from .timing import Run, time_run


@dataclass(frozen=True)
class Workload:
    context: int = 128  # Prompt tokens.
    tokens: int = 512
    runs: int = 5
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    batch: int = 1

    def __post_init__(self) -> None:
        Request([0], **vars(self.sampling))  # Refuses a bad option before any model is loaded.

    def request(self, vocab: int, index: int = 0) -> Request:
        """Every sampling option is set, so that a model's own defaults can't change what is measured."""
        prompt = random.Random(index).choices(range(vocab), k=self.context)
        return Request(
            prompt, max_tokens=self.tokens, ignore_eos=True, prefix_cache=False, speculate=False, **vars(self.sampling)
        )

    def shortened(self, tokens: int, runs: int) -> "Workload":
        return replace(self, tokens=min(self.tokens, tokens), runs=min(self.runs, runs))


@dataclass(frozen=True)
class Measurement(Setup):
    """Its fields are the keys of `bench --json`."""

    context: int
    tokens: int
    sampling: Sampling
    tokens_per_second: float  # Of each request.
    total_tokens_per_second: float
    first_token_ms: float
    bytes_per_token: float
    bytes_per_second: float
    peak_bandwidth: float | None
    bandwidth_share: float | None
    peak_memory_bytes: int | None
    routing: Routing | None  # None for a dense model, and where the backend doesn't count.
    runs: tuple[Run, ...]


def measure(engine: Engine, workload: Workload, progress: Progress) -> Measurement:
    info, batch = engine.info, workload.batch
    if info.max_batch < batch:
        raise BackendError(
            f"--batch is {batch}, and here the {info.backend} backend decodes {info.max_batch} at a time"
        )
    requests = [workload.request(info.vocab, index) for index in range(batch)]
    stage = f"Timing {info.backend}"
    loaded = loaded_model(engine)
    runs, routed, experts = [], loaded.backend.routed, loaded.spec.experts if loaded.spec else None
    for done in range(workload.runs + 1):
        if done == 1 and routed is not None:
            with engine.exclusive():
                routed.zero_()
        progress(stage, done, workload.runs + 1)
        runs.append(time_run(engine, requests))
    progress(stage, workload.runs + 1, workload.runs + 1)
    del runs[0]  # The warm-up.

    rate = median(run.tokens_per_second for run in runs)
    with engine.exclusive():
        routing = Routing.of(routed, experts, batch) if experts and routed is not None and routed.any() else None
    bytes_per_step = _weight_bytes(engine, routing) + median(_kv_bytes(engine, workload.context, run) for run in runs)
    return Measurement(
        **setup_fields(info, speculation=False, batch=batch),
        context=workload.context,
        tokens=workload.tokens,
        sampling=workload.sampling,
        tokens_per_second=rate,
        total_tokens_per_second=rate * batch,
        first_token_ms=median(run.first_token_ms for run in runs),
        bytes_per_token=bytes_per_step / batch,
        bytes_per_second=bytes_per_step * rate,
        peak_bandwidth=info.peak_bandwidth,
        bandwidth_share=bytes_per_step * rate / info.peak_bandwidth if info.peak_bandwidth else None,
        peak_memory_bytes=peak_memory(),
        routing=routing,
        runs=tuple(runs),
    )


def _weight_bytes(engine: Engine, routing: Routing | None) -> float:
    """A step reads each weight once, and a batch activates more experts than one token does."""
    spec, one_token = loaded_model(engine).spec, engine.info.weight_bytes_per_token
    if routing is None or spec is None or spec.experts is None:
        return one_token
    one_more = spec.with_experts(active=routing.active + 1)
    each = weight_bytes_per_token(loaded_model(engine).backend, one_more) - one_token
    return one_token + each * (routing.experts_per_step - routing.active)


def _kv_bytes(engine: Engine, context: int, run: Run) -> float:
    """Each request's keys and values at the positions that were timed. None are counted if the layers are unknown."""
    if (spec := loaded_model(engine).spec) is None:
        return 0
    kv_values = sum(
        fmean(map(spec.kv_values_per_token, range(context + first, context + last))) for first, last in run.spans
    )
    value_bytes: int = 1 if engine.info.kv else getattr(torch, engine.info.dtype).itemsize
    return kv_values * value_bytes
