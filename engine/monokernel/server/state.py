"""The engine as the routes see it: loading, ready or failed."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..options import Progress
from .api.core.errors import UnavailableError

if TYPE_CHECKING:
    from ..runtime.engine import Engine


class Service(Protocol):
    """What a server runs for: one engine, or a pool of replicas."""

    @property
    def loaded(self) -> bool: ...

    @property
    def error(self) -> Exception | None:
        """Why this process will never answer again."""

    async def close(self) -> None:
        """Cuts the answers in progress short."""


class EngineState:
    """One thread loads while others read; each attribute is replaced whole, so no lock is needed."""

    def __init__(self, engine: "Engine | None" = None) -> None:
        self.engine = engine
        self.progress: tuple[str, int, int] = ("Starting", 0, 0)  # Stage, steps done, steps in all.
        self._load_error: Exception | None = None

    @property
    def loaded(self) -> bool:
        return self.engine is not None

    @property
    def error(self) -> Exception | None:
        """The load failed, or the device was lost."""
        return self._load_error if self.engine is None else self.engine.failure

    def load(self, load: "Callable[[Progress], Engine]") -> None:
        try:
            self.engine = load(self._report)
        except Exception as error:
            self._load_error = error

    def ready(self) -> "Engine":
        """The engine, or an error that says why it can't take a request."""
        if self.error is not None:
            raise UnavailableError(f"The model is unavailable: {self.error}")
        if self.engine is None:
            raise UnavailableError(f"The model is still loading ({self.progress[0]}).")
        return self.engine

    async def close(self) -> None:
        if self.engine is not None:
            await asyncio.to_thread(self.engine.close)

    def _report(self, stage: str, done: int, total: int) -> None:
        self.progress = (stage, done, total)
