"""Which lanes race a served engine."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...model.features import features
from ...options import WEIGHT_FORMATS
from ...runtime.info import Info
from ...runtime.internals import loaded_model
from .lanes import NAMES, Copy, EngineLane, Served, weights_option

if TYPE_CHECKING:
    from ...model.spec import ModelSpec
    from ...runtime.engine import Engine

# A baseline with a static cache attends over all of it, so a longer one would slow that lane unfairly.
CONTEXT = 2048
STACKED_FORMAT = "fp8"  # The one that also races with speculation.


class Entrants:
    """Each engine's plain lane, followed by its lanes with speculation or a batch."""

    def __init__(self, engine: Engine, model: str | Path | None, without: Collection[str] = ()) -> None:
        info, served, loaded = engine.info, Served(engine), loaded_model(engine)
        self.context = min(CONTEXT, info.context)
        obstacles, model = _obstacles(info, loaded.spec), model or info.model
        obstacles = {backend: why for backend, why in obstacles.items() if backend not in without}
        self.absent = [f"{NAMES[backend]} {why}" for backend, why in obstacles.items() if why]

        # A served engine that is quantised has the stacked lane already.
        stacks = info.speculation and served.weights is None
        drafter = loaded.drafter_choice if info.drafter else "none"
        copy_as = partial(Copy, model, loaded.source.commit if loaded.source else None, self.context)
        self._copies = [
            copy_as(
                info.backend, weights, stacks and weights == STACKED_FORMAT, drafter, info.gpus, info.ranks, info.kv
            )
            for weights in _other_formats(info, loaded.spec)
        ]
        self._copies += [copy_as(backend) for backend, why in obstacles.items() if not why]

        self.lanes = [EngineLane(served)]
        if info.speculation:
            self.lanes.append(EngineLane(served, speculation=True))
        if info.max_batch > 1:
            self.lanes.append(EngineLane(served, batch=info.max_batch))
        for copy in self._copies:
            self.lanes.append(EngineLane(copy))
            if copy.speculate:
                self.lanes.append(EngineLane(copy, speculation=True))

    def close(self) -> None:
        for copy in self._copies:
            copy.close()


def _obstacles(info: Info, spec: ModelSpec | None) -> dict[str, str | None]:
    """For each other backend, why it can't race here, or None if it can."""
    obstacles = {
        "monokernel": "needs a GPU" if info.device == "CPU" else "is not the backend being served",
        "compiled": "needs a GPU for its CUDA graphs" if info.device == "CPU" else None,
        "transformers": None if find_spec("transformers") else "is not installed (pip install transformers)",
    }
    if spec is None or features(spec):
        obstacles["compiled"] = "does not run this model"
    elif spec.experts:
        obstacles["compiled"] = "does not run mixtures of experts"
    if spec and features(spec) and info.stored_weights != info.dtype:
        obstacles["transformers"] = "runs this model only unquantised"
    if spec and spec.lanes:
        obstacles["transformers"] = "does not run this model"
    obstacles.pop(info.backend, None)
    return obstacles


def _other_formats(info: Info, spec: ModelSpec | None) -> list[str | None]:
    """Only the kernel gains speed from a weight format, so other backends race none."""
    if info.backend != "monokernel" or weights_option(info.stored_weights):
        return []
    served = weights_option(info.weights)
    if spec and spec.layer_format and not served:  # Such as a GGUF file's, which is quantised already.
        return []
    return [weights for weights in (None, *WEIGHT_FORMATS) if weights != served]
