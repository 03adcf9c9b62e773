"""What our own front ends need of an engine beyond its public members. None of it is exported."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.base import Backend, DraftingBackend, wait_for_full_speed
from ..model.spec import ModelSpec
from ..request import Request
from .stream import Stream

if TYPE_CHECKING:  # The server imports this module, and answers before torch has loaded.
    from ..text.codec import Codec
    from ..weights.drafter import DrafterWeights
    from ..weights.hub import Source
    from .engine import Engine


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    codec: "Codec | None"  # None where prompts and answers are token ids alone.
    spec: ModelSpec | None  # None where only transformers implements the model.
    source: "Source | None"  # Its folder holds the very files that were loaded, wherever the name has moved since.
    drafter_choice: str | Path | None  # As `Engine.load` was given it.


def loaded_model(engine: "Engine") -> LoadedModel:
    spec = engine._spec if isinstance(engine._spec, ModelSpec) else None
    return LoadedModel(engine._backend, engine._text, spec, engine._source, engine._drafter_choice)


def warm_up_text(engine: "Engine") -> None:
    """Builds the indexes of the vocabulary that only some requests need. Each holds the GIL, and so every stream."""
    if engine._text:
        engine._text.tokenizer.prepare()
        if "grammar" in engine._supports:
            engine._text.compiler(engine.info.vocab)


def finish_loading(engine: "Engine") -> None:
    """Waits until decoding is at full speed. A user's first answer does not wait for that, but a figure must."""
    with engine.exclusive():
        wait_for_full_speed(engine._backend)


def watch(engine: "Engine", watcher: Callable[[Request | None], None]) -> None:
    """On each request's own thread, it is called with None at once, and with the request when that is accepted."""
    engine._watcher = watcher


def is_idle(engine: "Engine") -> bool:
    return engine._scheduler.idle


def swap_drafter(engine: "Engine", weights: "DrafterWeights") -> None:
    """Takes a turn in the queue, so no answer has two drafters."""
    backend = engine._backend
    assert isinstance(backend, DraftingBackend)
    with engine._scheduler.hold(lambda: backend.use_drafter(weights)):
        engine.info = replace(engine.info, drafter=backend.drafter)


def places(engine: "Engine") -> int:
    """The most requests that can run and wait at once."""
    return engine._places


def stream_samples(engine: "Engine", request: Request, count: int) -> list[Stream]:
    """Queues `count` answers to one request, or none. Their seeds count up, and the prompt is tokenised once."""
    return engine._stream_samples(request, count)


def stream_alone(engine: "Engine", requests: Sequence[Request], *, forget: bool = False) -> list[Stream]:
    """For timing: up to `max_batch` requests start together once loading has finished, and have the device alone.

    `forget` first empties the n-gram table, which an answer that it has seen would flatter.
    """
    return engine._stream_alone(requests, forget)
