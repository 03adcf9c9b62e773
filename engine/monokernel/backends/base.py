"""What the engine needs from anything that turns token ids into more token ids."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from ..request import Logprobs, Sampling

if TYPE_CHECKING:  # The server imports this module, and answers before torch has loaded.
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from ..model.spec import Dtype
    from ..weights.drafter import DrafterWeights

# A backend names in its attribute `supports` which of these fields of a job it honours. The engine refuses the rest.
OPTIONAL_FIELDS = frozenset({"grammar", "logit_bias", "prompt_logprobs"})


class Grammar(Protocol):
    """How far one answer has come in its grammar. `constraint.py` says how a backend is to use it."""

    def accept(self, token: int) -> bool:
        """Advances only if the token is allowed. An end token is allowed wherever the answer may end."""
        ...

    def forced(self) -> Sequence[int]:
        """Tokens that must come next: the end token, once `complete`. It does not advance."""
        ...

    def mask(self) -> "NDArray[np.uint32]":
        """Id i is allowed if bit i % 32 of word i // 32 is set. There is always one, and none from `Job.vocab` up."""
        ...

    def complete(self) -> bool:
        """Whether an end token must come next. Once one is accepted, nothing may."""
        ...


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
    speculate: bool = False  # Only where the backend has `ngram_table`.
    prediction: Sequence[int] = ()  # Valid ids, at most `backend.context` of them.
    cancelled: Event = field(default_factory=Event)
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # For ids below `vocab`; added after the penalties.
    grammar: Grammar | None = None  # Only with an end token in `eos`.
    prompt_logprobs: int | None = None  # Only with `prefix_cache` off.


class Verdict(NamedTuple):
    """What a chosen token meant for the drafts. One that was not drafted ends its step."""

    drafted: bool = False
    predicted: int = 0  # Drafts from the job's prediction that it settled: accepted if `drafted`, else rejected.


@dataclass(frozen=True)
class Tokens:
    """New tokens. A job that waits for memory, or is in a long prefill, gives none, so that others can advance."""

    ids: Sequence[int] = ()
    times: Sequence[float] = ()  # When each was chosen, on the scale of time.perf_counter().
    cached: int = 0  # Prompt tokens that needed no prefill.
    logprobs: Sequence[Logprobs] = ()
    verdicts: Sequence[Verdict] = ()  # One for each token, or none if nothing was drafted.
    prompt_logprobs: Sequence[Logprobs] = ()  # With a job's first tokens: one for each of `job.prompt[1:]`.
    prefilled: int = 0  # Without tokens: how many of the prompt's are in the cache.


@dataclass(frozen=True)
class ForeignSpec:
    """What is known of a model that only transformers implements. Its layers and its cache are not."""

    vocab: int
    max_positions: int
    dtype: "Dtype"
    parameters: int
    parameters_per_token: int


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

    @property
    def max_batch(self) -> int: ...

    @property
    def ngram_table(self) -> "Tensor | None":
        """What speculation has learnt of the model; zeros know nothing. None if the backend does not speculate."""
        ...

    @property
    def routed(self) -> "Tensor | None":
        """int32 [layer, expert]: how often decode steps chose each since it was last zeroed. None if not counted."""
        ...

    def decode(self, job: Job) -> Generator[Tokens, None, None]:
        """Runs a job until an end token (which is yielded), `max_tokens`, a cancel or `close()`.

        Up to `max_batch` of these are open at once, and one thread advances them in turn.
        """
        ...


def wait_for_full_speed(backend: Backend) -> None:
    """A backend that answers before it has all of its kernels has `finish_loading`. Nothing may be decoding."""
    if finish := getattr(backend, "finish_loading", None):
        finish()


@runtime_checkable
class DraftingBackend(Backend, Protocol):
    """One that can draft with a learned drafter."""

    @property
    def drafter(self) -> str | None:
        """The name of the one in use."""
        ...

    def use_drafter(self, weights: "DrafterWeights") -> None:
        """On the scheduler's thread, while no job is open. It empties the prefix cache.

        If the backend can't run these weights it raises BackendError, and goes on as it was.
        """
