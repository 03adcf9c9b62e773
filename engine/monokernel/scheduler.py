"""A bounded first-come queue, and the one thread that uses the device."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Event, Thread, current_thread
from typing import Protocol

from .errors import BusyError, DeviceLostError, MonokernelError
from .faults import explain


class Turn(Protocol):
    def run(self) -> None:
        """Use the device, on the worker thread."""

    def interrupt(self) -> None:
        """Make `run` return soon, from any thread."""

    def finish(self, error: MonokernelError | None) -> None:
        """Called exactly once, whether or not the turn ran, when it no longer takes up room."""


class Scheduler:
    def __init__(self, max_queue: int) -> None:
        self.failure: DeviceLostError | None = None
        self._max_queue = max_queue
        # Reentrant, because the garbage collector may cancel a dropped stream at any point of any thread.
        self._changed = Condition()
        self._current: Turn | None = None
        self._queue: deque[Turn] = deque()
        self._closed = False
        self._worker = Thread(target=self._work, name="monokernel-decode", daemon=True)
        self._worker.start()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self) -> None:
        with self._changed:
            if self.failure:
                raise DeviceLostError(str(self.failure))
            if self._closed:
                raise _shutting_down()
            if self._current and len(self._queue) >= self._max_queue:
                raise BusyError(f"The queue is full, with {len(self._queue)} requests waiting; try again shortly")

    def submit(self, turn: Turn) -> None:
        with self._changed:
            self.check_room()
            if self._current:
                self._queue.append(turn)
            else:
                self._current = turn
                self._changed.notify()

    def cancel(self, turn: Turn) -> None:
        with self._changed:
            turn.interrupt()
            try:
                self._queue.remove(turn)
            except ValueError:
                return
        turn.finish(None)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Wait for a turn, and keep the device idle until the block ends."""
        turn = _Hold()
        self.submit(turn)
        try:
            turn.decided.wait()
            if turn.error:
                raise turn.error
            yield
        finally:
            self.cancel(turn)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            refused, self._queue = self._queue, deque()
            if self._current:
                self._current.interrupt()
            self._changed.notify()
        for turn in refused:
            turn.finish(_shutting_down())
        if current_thread() is not self._worker:
            self._worker.join(timeout=30)  # A thread left inside PyTorch would abort the interpreter's exit.

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._current or self._closed)
            if (turn := self._current) is None:
                return False
        error = None
        try:
            turn.run()
        except Exception as raised:
            error = explain(raised)
        refused: deque[Turn] = deque()
        with self._changed:
            if isinstance(error, DeviceLostError):
                self.failure = error
                refused, self._queue = self._queue, refused
            self._current = self._queue.popleft() if self._queue else None
        turn.finish(error)
        for waiting in refused:
            waiting.finish(DeviceLostError(str(error)))
        return True


class _Hold:
    def __init__(self) -> None:
        self.decided, self._released = Event(), Event()
        self.error: MonokernelError | None = None

    def run(self) -> None:
        self.decided.set()
        self._released.wait()

    def interrupt(self) -> None:
        self._released.set()

    def finish(self, error: MonokernelError | None) -> None:
        self.error = error
        self.decided.set()


def _shutting_down() -> BusyError:
    return BusyError("The engine is shutting down")
