"""What the engine needs from anything that turns token ids into more token ids."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Protocol

from .request import Logprobs, Sampling

# Called with a stage's name, such as "Packing weights", and how many of its steps are done out of how many.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Job:
    """The engine guarantees a prompt of valid ids, and `len(prompt) + max_tokens <= backend.context`."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    vocab: int  # Ids from here up are padding rows that the tokenizer lacks; they are never chosen.
    eos: frozenset[int] = frozenset()
    logprobs: int | None = None
    prefix_cache: bool = True
    cancelled: Event = field(default_factory=Event)


@dataclass(frozen=True)
class Tokens:
    """One or more new tokens."""

    ids: Sequence[int]
    times: Sequence[float]  # When each was chosen, on the scale of time.perf_counter().
    cached: int = 0  # Prompt tokens that needed no prefill.
    logprobs: Sequence[Logprobs] = ()


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str:
        """Such as "NVIDIA H100 80GB HBM3" or "CPU"."""
        ...

    @property
    def dtype(self) -> str:
        """The format that the weights are held in, such as "bfloat16"."""
        ...

    @property
    def context(self) -> int: ...

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        """Run one job at a time, until an end token (which is yielded), `max_tokens`, a cancel or `close()`."""
        ...
