"""What a lane is, and the lanes that run in this process."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..backend import Progress
from ..choices import WEIGHT_FORMATS
from ..errors import BusyError, ContextLengthError
from ..request import Request
from .abort import Abort
from .results import Run
from .timeline import FRAME_SECONDS, Chunk

if TYPE_CHECKING:
    from ..engine import Engine

# A baseline with a static cache attends over all of it, so a longer one would slow that lane unfairly.
CONTEXT = 2048

NAMES = {
    "monokernel": "monokernel",
    "compiled": "PyTorch compiled",
    "pytorch": "PyTorch eager",
    "transformers": "transformers",
}


@dataclass(frozen=True)
class Watcher:
    """Where a lane reports while it runs."""

    progress: Progress
    chunk: Callable[[Chunk], None]
    abort: Abort


class Lane(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def backend(self) -> str: ...

    @property
    def queues(self) -> bool:
        """Whether its requests pass through the served engine's queue. For any other lane the race holds that queue."""
        ...

    def prepare(self, progress: Progress) -> None: ...

    def run(self, request: Request, watcher: Watcher) -> Run: ...


def lane_name(backend: str, weights: str | None) -> str:
    """A quantised lane says so wherever its figures go."""
    name = NAMES.get(backend, backend)
    return f"{name} {weights}" if weights in WEIGHT_FORMATS else name


class ServedLane:
    """The engine that also answers the chat."""

    queues = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.backend = engine.info.backend
        self.name = lane_name(self.backend, engine.info.weights)

    def prepare(self, progress: Progress) -> None:
        """It is loaded already."""

    def run(self, request: Request, watcher: Watcher) -> Run:
        return _run(self, self._engine, request, watcher)


class BaselineLane:
    """A second copy of the model, loaded for the first race and kept, since compiling it is slow."""

    queues = False

    def __init__(self, backend: str, model: str | Path, context: int, weights: str | None = None) -> None:
        self.backend = backend
        self.name = lane_name(backend, weights)
        self._weights = weights
        self._model = model
        self._context = context
        self._engine: Engine | None = None

    def prepare(self, progress: Progress) -> None:
        from ..engine import Engine  # Late, so that the port can answer before torch is imported.

        if self._engine is None:
            progress("Loading", 0, 0)
            self._engine = Engine.load(
                self._model, backend=self.backend, weights=self._weights, context=self._context, progress=progress
            )

    def run(self, request: Request, watcher: Watcher) -> Run:
        assert self._engine is not None, "prepare() comes first"
        return _run(self, self._engine, request, watcher)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


def baselines(engine: Engine, model: str | Path | None) -> tuple[list[BaselineLane], list[str]]:
    """The baselines that can race `engine` here, and why each of the others can't."""
    info = engine.info
    obstacles = {
        "monokernel": "needs a GPU" if info.device == "CPU" else "is not the backend being served",
        "compiled": "needs a GPU for its CUDA graphs" if info.device == "CPU" else None,
        "transformers": None if find_spec("transformers") else "is not installed (pip install transformers)",
    }
    obstacles.pop(info.backend, None)
    context = min(CONTEXT, info.context)
    lanes = [BaselineLane(backend, model or info.model, context) for backend, why in obstacles.items() if not why]
    return lanes, [f"{NAMES[backend]} {why}" for backend, why in obstacles.items() if why]


def formats(engine: Engine, model: str | Path | None) -> list[BaselineLane]:
    """The kernel in each other weight format. Other backends gain no speed from one, so they race none."""
    info = engine.info
    if info.backend != "monokernel" or info.stored_weights in WEIGHT_FORMATS:
        return []
    served = info.weights if info.weights in WEIGHT_FORMATS else None
    others = [weights for weights in (None, *WEIGHT_FORMATS) if weights != served]
    return [BaselineLane(info.backend, model or info.model, min(CONTEXT, info.context), weights) for weights in others]


def fit(request: Request, engine: Engine) -> Request:
    """The request, cut to the room that every lane has."""
    context = min(CONTEXT, engine.info.context)
    room = context - len(engine.encode(request))
    if room < 2:
        raise ContextLengthError(f"The prompt is too long: a race has room for {context:,} tokens in all.", "prompt")
    return replace(request, max_tokens=min(request.max_tokens or room, room))


def _run(lane: Lane, engine: Engine, request: Request, watcher: Watcher) -> Run:
    times: list[float] = []
    sizes: list[int] = []
    with engine.stream(request) as stream, watcher.abort.through(stream.cancel):
        for delta in stream:
            chunk = Chunk.of(engine, delta)
            times += chunk.times
            sizes += chunk.sizes
            watcher.chunk(chunk)
            if (result := delta.result) is None:
                time.sleep(FRAME_SECONDS)  # Waking for every token would take the GIL from the lane being timed.
    assert result is not None, "a stream's last delta holds its result"
    if result.finish_reason == "cancelled":
        raise BusyError("The server is shutting down.")
    return Run(
        name=lane.name,
        backend=result.backend,
        device=result.device,
        text=result.text,
        times=tuple(times),
        sizes=tuple(sizes),
        first_token_ms=result.first_token_ms,
        tokens_per_second=result.tokens_per_second,
        setup_seconds=0.0,
    )
