"""Measures a backend, and then the baselines, one at a time so that none takes memory or time from another."""

from collections.abc import Callable
from dataclasses import dataclass

from ..backends.cuda.profile import Profile
from ..errors import BackendError, DeviceLostError, UnsupportedError
from ..options import BASELINES, Progress
from ..runtime.engine import Engine
from .measure import Measurement, Workload, measure
from .memory import release_memory, streaming_rate
from .timeline import trace

# At some 40 tokens/s, the usual workload would keep transformers busy for over a minute.
TRANSFORMERS_TOKENS, TRANSFORMERS_RUNS = 64, 3


@dataclass(frozen=True)
class Report:
    main: Measurement
    streaming_bytes_per_second: float
    baselines: list[Measurement]
    unavailable: dict[str, str]  # Why each missing baseline could not run.
    profile: Profile | None

    def speedup(self, baseline: Measurement) -> float:
        return self.main.tokens_per_second / baseline.tokens_per_second


def run_bench(
    load: Callable[[str], Engine],
    backend: str,
    workload: Workload,
    progress: Progress,
    *,
    compare: bool = False,
    profile: bool = False,
) -> Report:
    """`load` builds an engine from a backend's name."""

    def lane(name: str, workload: Workload, traced: bool = False) -> tuple[Measurement, Profile | None]:
        release_memory()
        with load(name) as engine:
            measurement = measure(engine, workload, progress)
            if not traced:
                return measurement, None
            progress("Compiling and running a traced build", 0, 1)
            return measurement, trace(engine, workload.context + workload.tokens // 2)

    main, stages = lane(backend, workload, profile)
    baselines, unavailable = [], {}
    for name in BASELINES:
        if compare and name != main.backend:
            work = workload.shortened(TRANSFORMERS_TOKENS, TRANSFORMERS_RUNS) if name == "transformers" else workload
            try:
                baselines.append(lane(name, work)[0])
            except DeviceLostError:
                raise
            except (BackendError, UnsupportedError) as error:
                unavailable[name] = str(error)
    release_memory()
    return Report(main, streaming_rate(), baselines, unavailable, stages)
