"""What a lane is, and the lanes that run in this process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ...errors import BackendError, BusyError
from ...options import WEIGHT_FORMATS, Progress
from ...request import Request, Result, tokens_per_step
from ...runtime.internals import stream_alone
from ...runtime.stream import Stream
from .abort import Abort
from .results import Run
from .timeline import FRAME_SECONDS, Chunk

if TYPE_CHECKING:
    from ...runtime.engine import Engine

NAMES = {
    "monokernel": "monokernel",
    "compiled": "PyTorch compiled",
    "pytorch": "PyTorch eager",
    "transformers": "transformers",
}


def weights_option(name: str) -> str | None:
    """The `--weights` that an engine's `info.weights` stands for. MXFP4 experts are no choice, and don't count."""
    return next((format for format in name.split()[0].split("+") if format in WEIGHT_FORMATS), None)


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
    def speculation(self) -> bool | None: ...

    @property
    def batch(self) -> int | None: ...

    @property
    def queues(self) -> bool:
        """Whether its requests pass through the served engine's queue. For our other lanes the race holds it."""
        ...

    def prepare(self, progress: Progress) -> None: ...

    def run(self, request: Request, watcher: Watcher) -> Run: ...


class Served:
    """The engine that also answers the chat."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.backend, self.weights = engine.info.backend, weights_option(engine.info.weights)
        self.kv = engine.info.kv

    @property
    def has_drafter(self) -> bool:
        """A server that learns gains one as it runs."""
        return self._engine.info.drafter is not None

    def engine(self, progress: Progress) -> Engine:
        return self._engine


@dataclass
class Copy:
    """A second copy of the model, loaded for the first race and kept, since compiling it is slow."""

    model: str | Path
    revision: str | None  # The served commit: the name may have moved on since.
    context: int
    backend: str
    weights: str | None = None
    speculate: bool = False
    drafter: str | Path | None = "none"  # As `Engine.load` takes it.
    gpus: int = 1
    ranks: int | None = None
    kv: str | None = None
    _engine: Engine | None = None

    @property
    def has_drafter(self) -> bool:
        """Once it has loaded, what is so; until then, what is meant."""
        return self._engine.info.drafter is not None if self._engine else self.drafter != "none"

    def engine(self, progress: Progress) -> Engine:
        from ...runtime.engine import Engine  # Late, so that the port can answer before torch is imported.

        if self._engine is None:
            progress("Loading", 0, 0)
            self._engine = Engine.load(
                self.model,
                revision=self.revision,
                backend=self.backend,
                weights=self.weights,
                context=self.context,
                speculate=self.speculate,
                max_batch=1,
                progress=progress,
                drafter=self.drafter if self.speculate else None,
                gpus=self.gpus,
                ranks=self.ranks,
                kv=self.kv,
            )
        return self._engine

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


class EngineLane:
    """One way to run an engine. Its name says what it uses, wherever its figures go."""

    def __init__(self, source: Served | Copy, *, speculation: bool = False, batch: int = 1) -> None:
        self._source, self.speculation, self.batch = source, speculation, batch
        self.backend, self.queues = source.backend, isinstance(source, Served)

    @property
    def name(self) -> str:
        drafts = " + learned drafter" if self._source.has_drafter else " + speculation"
        return (
            NAMES.get(self.backend, self.backend)
            + (f" {self._source.weights}" if self._source.weights else "")
            + (f" with {self._source.kv} KV" if self._source.kv else "")
            + (drafts if self.speculation else "")
            + (f" in a batch of {self.batch}" if self.batch > 1 else "")
        )

    def prepare(self, progress: Progress) -> None:
        info = self._source.engine(progress).info
        if self.speculation and not info.speculation:
            raise BackendError(info.note or "This engine does not speculate.")

    def run(self, request: Request, watcher: Watcher) -> Run:
        engine = self._source.engine(watcher.progress)
        # Copies of one request write one text, so a batch stays full to its end.
        requests = [replace(request, speculate=self.speculation)] * self.batch
        with ExitStack() as stack:
            # Speculation would be flattered by a table that had learnt this answer from a warm-up or an earlier race.
            streams = [stack.enter_context(each) for each in stream_alone(engine, requests, forget=self.speculation)]
            for stream in streams:
                stack.enter_context(watcher.abort.through(stream.cancel))
            answers = [_read(engine, streams[0], watcher.chunk)]
            answers += [_read(engine, neighbour, lambda chunk: None) for neighbour in streams[1:]]
        if any(result.finish_reason == "cancelled" for _, result in answers):
            raise BusyError("The server is shutting down.")
        whole, result = answers[0]
        return Run(
            name=self.name,
            backend=result.backend,
            device=result.device,
            text=result.text,
            times=whole.times,
            sizes=whole.sizes,
            first_token_ms=result.first_token_ms,
            tokens_per_second=result.tokens_per_second,
            setup_seconds=0.0,
            weights=engine.info.weights,
            speculation=result.speculated,
            batch=self.batch,
            tokens_per_step=tokens_per_step(result),
            total_tokens_per_second=_total_rate(answers) if self.batch > 1 else result.tokens_per_second,
            one_pass=engine.info.one_pass,
        )


def _read(engine: Engine, stream: Stream, show: Callable[[Chunk], None]) -> tuple[Chunk, Result]:
    times: list[float] = []
    sizes: list[int] = []
    for delta in stream:
        chunk = Chunk.of(engine, delta)
        times += chunk.times
        sizes += chunk.sizes
        show(chunk)
        if (result := delta.result) is None:
            time.sleep(FRAME_SECONDS)  # Waking for every token would take the GIL from the lane being timed.
    assert result is not None, "a stream's last delta holds its result"
    return Chunk(result.text, tuple(times), tuple(sizes)), result


def _total_rate(answers: Sequence[tuple[Chunk, Result]]) -> float | None:
    """Over the whole batch's span. A sum of the requests' rates would be too high where they fail to overlap."""
    moments = [result.queued_ms / 1000 + seconds for whole, result in answers for seconds in whole.times]
    timed = len(moments) - len(answers)
    return timed / (max(moments) - min(moments)) if timed > 0 else None
