"""The choices of one HTTP request, from the engine's queue to the deltas that every protocol shows."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from ....request import Delta, Request, Result
from ....runtime.internals import places, stream_samples
from . import limits
from .errors import ApiError, UnavailableError
from .interleave import interleave

if TYPE_CHECKING:
    from .... import Engine, Stream

# An event per token costs four times the CPU. The first and the last token never wait.
MERGE_SECONDS = 0.02
CUT_SHORT = "The server is shutting down, and cut this answer short."


def check_choices(engine: "Engine", prompts: int, n: int, stops: Sequence[str]) -> None:
    choices, param = prompts * n, "prompt" if prompts > 1 else "n"
    if choices > limits.CHOICES:
        raise ApiError(400, f"The prompts times n make {choices} choices; the limit is {limits.CHOICES}.", param=param)
    if choices > places(engine):
        message = (
            f"The prompts times n make {choices} choices, and this server's batch and queue hold {places(engine)}. "
            "Ask for fewer, or start it with a larger --max-queue."
        )
        raise ApiError(400, message, param=param)
    if sum(map(len, stops)) * choices > limits.STOP_CHARACTERS:
        message = f"The stop strings' characters times the choices are over the limit of {limits.STOP_CHARACTERS}."
        raise ApiError(400, message, param="stop")


class Generation:
    def __init__(self, engine: "Engine", requests: Sequence[Request], n: int = 1, prompt_only: bool = False) -> None:
        """Queues `n` choices for each request, or none. With `prompt_only`, what they generate is dropped."""
        self.engine, self.requests, self.n = engine, requests, n
        self.streams: list[Stream] = []
        self.results: dict[int, Result] = {}  # By choice. In a batch, any may end first.
        self._prompt_only = prompt_only
        try:
            for request in requests:
                self.streams += stream_samples(engine, request, n) if n > 1 else [engine.stream(request)]
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        for stream in reversed(self.streams):  # Last first, so that none starts as the one before it ends.
            stream.cancel()

    @property
    def running(self) -> int:
        """The choices that have left the queue, and whose end is yet to be read."""
        return sum(stream.started for index, stream in enumerate(self.streams) if index not in self.results)

    @property
    def ended(self) -> bool:
        return len(self.results) == len(self.streams)

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each with its choice's index. Those of choices that decode together come mixed."""
        async with aclosing(interleave([stream.every(MERGE_SECONDS) for stream in self.streams])) as deltas:
            async for index, delta in deltas:
                if delta.result is not None and delta.result.finish_reason == "cancelled":
                    self.results[index] = delta.result
                    # If the client is still there to read this, it was not the client.
                    raise UnavailableError(CUT_SHORT)
                if self._prompt_only:
                    delta = _without_answer(delta)
                if delta.result is not None:
                    self.results[index] = delta.result
                yield index, delta

    def usage(self) -> tuple[int, int, int]:
        """Prompt tokens, how many of them were cached, and completion tokens. A prompt counts once."""
        firsts = [result for index, result in self.results.items() if index % self.n == 0]
        return (
            sum(result.prompt_tokens for result in firsts),
            sum(result.cached_tokens for result in firsts),
            sum(len(result.token_ids) for result in self.results.values()),
        )

    def predicted(self) -> tuple[int, int]:
        """Drafts from the prediction that were accepted, and rejected."""
        return (
            sum(result.accepted_prediction_tokens for result in self.results.values()),
            sum(result.rejected_prediction_tokens for result in self.results.values()),
        )


def _without_answer(delta: Delta) -> Delta:
    """The engine reads a prompt only on its way to a token."""
    result = delta.result and replace(
        delta.result, text="", content="", blocks=(), token_ids=(), logprobs=(), steps=0, finish_reason="length"
    )
    return Delta("", (), (), result=result, prompt_logprobs=delta.prompt_logprobs)
