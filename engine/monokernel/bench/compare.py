"""Measures a backend, and then the baselines, one at a time so that none takes memory or time from another."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backend import Progress
from ..engine import Engine
from ..errors import BackendError, DeviceLostError
from .measure import Measurement, Workload, measure
from .memory import release_memory, streaming_rate

BASELINES = ("compiled", "transformers")
# At some 40 tokens/s, the usual workload would keep transformers busy for over a minute.
TRANSFORMERS_TOKENS, TRANSFORMERS_RUNS = 64, 3


@dataclass(frozen=True)
class Report:
    main: Measurement
    streaming_bytes_per_second: float
    baselines: list[Measurement]
    unavailable: dict[str, str]  # Why each missing baseline could not run.

    def speedup(self, baseline: Measurement) -> float:
        return self.main.tokens_per_second / baseline.tokens_per_second


def run_bench(
    load: Callable[[str], Engine], backend: str, workload: Workload, progress: Progress, *, compare: bool = False
) -> Report:
    """`load` builds an engine from a backend's name."""

    def lane(name: str, workload: Workload) -> Measurement:
        release_memory()
        with load(name) as engine:
            return measure(engine, workload, progress)

    main = lane(backend, workload)
    baselines, unavailable = [], {}
    for name in BASELINES:
        if compare and name != main.backend:
            work = workload.shortened(TRANSFORMERS_TOKENS, TRANSFORMERS_RUNS) if name == "transformers" else workload
            try:
                baselines.append(lane(name, work))
            except DeviceLostError:
                raise
            except BackendError as error:
                unavailable[name] = str(error)
    release_memory()
    return Report(main, streaming_rate(on_gpu=main.device != "CPU"), baselines, unavailable)
