"""What a protocol provides: a plan for each request, and an encoder that writes the answer in its terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ....request import Delta, Request, Result, tokens_per_step
from ....runtime.info import speculation_note
from .encoding import new_id
from .errors import ApiError
from .fields import Json
from .generation import Generation
from .sse import COMMENT


class Encoder(ABC):
    """A stream is `opening`, a `delta` for each, and `closing` or `failure`: the pieces of server-sent events.

    They may be called on any thread, one at a time.
    """

    id_prefix = ""
    heartbeat = COMMENT
    echoed_bytes = 0  # Of the request, which the reply repeats.

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.id = new_id(self.id_prefix)
        info = generation.engine.info
        self.provenance = {"model": info.model, "backend": info.backend, "device": info.device, "weights": info.weights}
        self.provenance |= {"kv": info.kv} if info.kv else {}

    @abstractmethod
    def whole(self) -> Json:
        """The reply that is not streamed, once every choice has its result."""

    def opening(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def delta(self, index: int, delta: Delta) -> Iterable[bytes]: ...

    @abstractmethod
    def closing(self) -> Iterable[bytes]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[bytes]: ...

    def timings(self) -> Json:
        """Of the first choice."""
        first, info = self.generation.results[0], self.generation.engine.info
        names = ("queued_ms", "first_token_ms", "tokens_per_second", "bandwidth_share", "speculated", "steps")
        timings = {name: getattr(first, name) for name in names}
        timings["tokens_per_step"] = tokens_per_step(first)
        timings["speculation_note"] = speculation_note(first.backend, info.one_pass) if first.speculated else None
        return timings


@dataclass(frozen=True)
class Plan:
    requests: Sequence[Request]
    encoder: Callable[[Generation], Encoder]
    n: int = 1  # Choices for each request.
    prompt_only: bool = False


def ends_in_calls(result: Result) -> bool:
    return bool(result.tool_calls) and result.finish_reason == "stop"
