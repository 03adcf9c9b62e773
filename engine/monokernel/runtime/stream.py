"""Carries one answer from the worker thread to its reader, who may be slow, asynchronous or gone."""

import asyncio
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from threading import Condition
from typing import Self

from ..errors import MonokernelError
from ..request import Delta
from ..text.blocks import coalesce
from .forks import Origin


class DeltaQueue:
    """Writing never waits. It holds one answer at most, which the context bounds."""

    def __init__(self) -> None:
        self.started = False
        self.prefilled = 0
        self.answering = False  # A token has come.
        self._origin = Origin()
        self._changed = Condition()
        self._unread: list[Delta] = []
        self._error: MonokernelError | None = None
        self._closed = False
        self._sleepers: dict[asyncio.Future[None], bool] = {}  # True for one that sleeps until the end.

    def put(self, delta: Delta) -> None:
        with self._changed:
            self._unread.append(delta)
            self._closed, self.answering = delta.result is not None, self.answering or bool(delta.token_ids)
            self._wake()

    def advance(self, prefilled: int) -> None:
        if prefilled > self.prefilled:
            with self._changed:
                self.prefilled = prefilled
                self._changed.notify_all()

    def wait_for_prefill(self, beyond: int) -> int | None:
        """None once it is over."""
        self._origin.check()
        with self._changed:
            self._changed.wait_for(lambda: self.prefilled > beyond or self.answering or self._closed)
            return self.prefilled if self.prefilled > beyond else None

    def fail(self, error: MonokernelError) -> None:
        with self._changed:
            self._error, self._closed = error, True
            self._wake()

    def take(self) -> Delta | None:
        """Everything unread, merged; then the error, if there was one; then None."""
        with self._changed:
            unread, self._unread = self._unread, []
            if not unread and (error := self._error):
                self._error = None
                raise error
        if len(unread) < 2:
            return unread[0] if unread else None
        return Delta(
            "".join(delta.text for delta in unread),
            tuple(chain.from_iterable(delta.token_ids for delta in unread)),
            tuple(chain.from_iterable(delta.times for delta in unread)),
            tuple(chain.from_iterable(delta.logprobs for delta in unread)),
            unread[-1].result,
            tuple(chain.from_iterable(delta.drafted for delta in unread)),
            coalesce(chain.from_iterable(delta.events for delta in unread)),
            unread[0].prompt_logprobs,
        )

    def wait(self) -> None:
        self._origin.check()
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._closed)

    async def sleep(self, *, until_end: bool = False) -> None:
        self._origin.check()
        future = asyncio.get_running_loop().create_future()
        with self._changed:
            if self._closed or (self._unread and not until_end):
                return
            self._sleepers[future] = until_end
        try:
            await future
        finally:
            with self._changed:
                self._sleepers.pop(future, None)

    def _wake(self) -> None:
        self._changed.notify_all()
        for future, until_end in list(self._sleepers.items()):
            if self._closed or not until_end:
                self._sleepers.pop(future, None)
                with suppress(RuntimeError):  # The reader's loop has closed.
                    future.get_loop().call_soon_threadsafe(_resolve, future)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Stream:
    """An answer in progress, read with `for` or `async for`. Each step gives all that came since the last one.

    The last `Delta` holds the result. Leaving a `with` block, or dropping the stream, cancels the work.
    """

    def __init__(
        self,
        mailbox: DeltaQueue,
        prompt_tokens: int,
        cancel: Callable[[], None],
        prompt_ids: Sequence[int] = (),
        notes: tuple[str, ...] = (),
    ) -> None:
        self.prompt_tokens, self.prompt_ids, self.notes = prompt_tokens, prompt_ids, notes
        self._deltas = mailbox
        self._cancel = weakref.finalize(self, cancel)

    @property
    def started(self) -> bool:
        """Whether the request has left the queue."""
        return self._deltas.started

    @property
    def prefilled(self) -> int:
        """How many of the prompt's tokens have been read, cached ones included."""
        return self.prompt_tokens if self._deltas.answering else self._deltas.prefilled

    def prefill_progress(self) -> Iterator[int]:
        """Gives `prefilled` as it grows, until the answer begins or the stream ends. A short prompt gives nothing."""
        done: int | None = 0
        while done := self._deltas.wait_for_prefill(done or 0):
            yield done

    def cancel(self) -> None:
        """Stop soon, from any thread. The stream still ends with a result, which holds the text so far."""
        self._cancel()

    async def every(self, seconds: float) -> AsyncGenerator[Delta, None]:
        """At most one `Delta` per interval, except that the first and the last are never held back."""
        async for delta in self:
            due = time.monotonic() + seconds
            yield delta
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._deltas.sleep(until_end=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        self._deltas.wait()
        if (delta := self._deltas.take()) is None:
            raise StopIteration
        return delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        await self._deltas.sleep()
        if (delta := self._deltas.take()) is None:
            raise StopAsyncIteration
        return delta

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
