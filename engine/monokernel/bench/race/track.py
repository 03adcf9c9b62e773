"""Runs a race: each lane in turn, and ours alone on the device."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

from ...errors import ContextLengthError, MonokernelError
from ...request import Request
from .abort import Abort, AbortedError
from .entrants import Entrants
from .lanes import Lane, Watcher
from .results import Race, Run
from .timeline import bandwidth_limit

if TYPE_CHECKING:
    from ...runtime.engine import Engine

Emit = Callable[[dict[str, Any]], None]

PROMPT = "Write a Python function that does a binary search on a sorted list."
MAX_TOKENS = 256
CPU_WARM_UP_TOKENS = 8

log = logging.getLogger(__name__)


class Track:
    def __init__(
        self, engine: Engine, model: str | Path | None, servers: Sequence[Lane] = (), without: Sequence[str] = ()
    ) -> None:
        self._engine = engine
        self._entrants = Entrants(engine, model, without)
        self.lanes: list[Lane] = [*self._entrants.lanes, *servers]
        self.absent = self._entrants.absent
        self._turn = Lock()

    def request(self, prompt: str, max_tokens: int = MAX_TOKENS, temperature: float = 0.0, seed: int = 0) -> Request:
        """Leaves nothing to a lane's own defaults, and no lane may reuse the prompt from its warm-up."""
        request = Request(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            seed=seed,
            prefix_cache=False,
        )
        context = self._entrants.context
        room = context - len(self._engine.encode(request))
        if room < 2:
            raise ContextLengthError(f"The prompt is too long: a race has room for {context:,} tokens in all", "prompt")
        return replace(request, max_tokens=min(max_tokens, room))

    def race(self, request: Request, emit: Emit, abort: Abort) -> Race:
        """A lane that fails is reported and left out. Raises AbortedError when stopped."""
        if not self._turn.acquire(blocking=False):
            for lane in range(len(self.lanes)):
                emit({"type": "stage", "lane": lane, "stage": "Waiting for another race to end", "done": 0, "total": 0})
            while not self._turn.acquire(timeout=0.1):
                abort.check()
        try:
            runs = [run for index in range(len(self.lanes)) if (run := self._attempt(index, request, emit, abort))]
        finally:
            self._turn.release()
        if not runs:
            raise MonokernelError("No lane finished.")
        info = self._engine.info
        return Race(
            date=datetime.now(UTC).date().isoformat(),
            model=info.model,
            device=info.device,
            weights=info.stored_weights,
            bandwidth_limit=bandwidth_limit(self._engine),
            prompt=str(request.prompt),
            max_tokens=request.max_tokens or 0,
            temperature=request.temperature or 0.0,
            seed=request.seed or 0,
            lanes=tuple(runs),
        )

    def close(self) -> None:
        self._entrants.close()

    def _attempt(self, index: int, request: Request, emit: Emit, abort: Abort) -> Run | None:
        def report(kind: str, **details: Any) -> None:
            emit({"type": kind, "lane": index, **details})

        lane = self.lanes[index]
        watcher = Watcher(
            progress=lambda stage, done, total: report("stage", stage=stage, done=done, total=total),
            chunk=lambda chunk: report("tokens", **asdict(chunk)),
            abort=abort,
        )
        try:
            run = self._time(lane, request, watcher)
        except AbortedError:
            raise
        except MonokernelError as error:
            log.warning(
                "Race lane %s failed: %s%s", lane.name, error, f" ({error.__cause__})" if error.__cause__ else ""
            )
            report("failed", message=str(error))
        except Exception as error:  # A baseline is other people's code, and its crash must not end the race.
            log.exception("Race lane %s crashed", lane.name)
            report("failed", message=f"It crashed with {type(error).__name__}; the server's log has the details.")
        else:
            report("finished", run=asdict(run))
            return run
        return None

    def _time(self, lane: Lane, request: Request, watcher: Watcher) -> Run:
        watcher.abort.check()
        outside = lane.backend == "server"  # It may hang, and our chats must not wait for it.
        if not outside:
            watcher.progress("Waiting for the device", 0, 0)
        with nullcontext() if lane.queues or outside else self._engine.exclusive():
            watcher.abort.check()
            start = time.perf_counter()
            lane.prepare(watcher.progress)
            watcher.progress("Compiling and warming up" if lane.backend == "compiled" else "Warming up", 0, 0)
            lane.run(self._warm_up(request), replace(watcher, chunk=lambda _: None))
            setup_seconds = time.perf_counter() - start
            watcher.progress("Running", 0, 0)
            return replace(lane.run(request, watcher), setup_seconds=setup_seconds)

    def _warm_up(self, request: Request) -> Request:
        """GPU libraries tune themselves for each new length, so there a lane runs the whole race twice."""
        if self._engine.info.device != "CPU":
            return request
        return replace(request, max_tokens=min(request.max_tokens or CPU_WARM_UP_TOKENS, CPU_WARM_UP_TOKENS))
