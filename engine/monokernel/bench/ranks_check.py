"""Checks and times tensor parallelism on the cards at hand, with random weights, against one of those cards."""

import gc
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from ..backends.cuda.backend import KernelBackend
from ..backends.cuda.probe import probe
from ..backends.cuda.self_check import BOUND, forced_logits, median_error
from ..errors import BackendError, MonokernelError
from ..model.presets import shortened
from ..options import MOST_BATCH
from ..runtime.engine import Engine, engine_from_weights
from ..runtime.internals import loaded_model
from ..weights.random import RandomWeights
from .measure import Workload, measure
from .stress import CONTEXT, stress

Show = Callable[[str, str], None]
_T = TypeVar("_T")
_WHOLE_7B_BYTES = 22e9  # One card must hold the dense model, to compare with.
_COMPARED = 8  # Positions.


@dataclass(frozen=True)
class Checks:
    dense: str = "qwen2.5-coder-7b"
    routed: str = "qwen3-coder-30b-a3b"
    layers: int = 4  # Of each, for all but the speed.
    context: int = CONTEXT
    tokens: int = 100_000  # That must repeat.
    workload: Workload = Workload(context=256, tokens=256, runs=3)  # noqa: RUF009 (it is frozen)


def check_ranks(gpus: int, ranks: int | None, show: Show, checks: Checks | None = None) -> bool:
    """Shows a row for each check, and stops at the first that fails."""
    step = "Cards"

    def load(shape: str, layers: int | None, split: bool, batch: int = 1) -> Engine:
        assert checks
        gc.collect()  # The engine before holds the cards' memory until then.
        return engine_from_weights(
            RandomWeights(shortened(shape, layers)),
            name=shape,
            backend="monokernel",
            context=checks.context,
            speculate=batch > 1,
            max_batch=batch,
            gpus=gpus if split else 1,
            ranks=ranks if split else None,
        )

    try:
        checks = checks or (Checks() if probe().memory_bytes >= _WHOLE_7B_BYTES else Checks("qwen2.5-coder-1.5b"))
        for step, shape in (("Dense", checks.dense), ("Experts", checks.routed)):
            expected = _using(load(shape, checks.layers, split=False), _logits)
            found, link = _using(load(shape, checks.layers, split=True), lambda each: (_logits(each), _link(each)))
            if step == "Dense":
                show("Link", link)
            error = median_error(found, expected)
            verdict = f"the logits differ from one rank's by {error:.2g} of their spread, and {BOUND} is allowed"
            if not error <= BOUND:
                raise BackendError(verdict)
            show(step, f"passed: {verdict} ({checks.layers} layers of {shape})")
        step = "Repeats"
        done = _using(load(checks.dense, checks.layers, True, MOST_BATCH), lambda each: stress(each, checks.tokens))
        show(step, f"passed: {done}")
        step = "Speed"
        one, several = (
            _using(load(checks.dense, None, split), lambda each: measure(each, checks.workload, lambda *_: None))
            for split in (False, True)
        )
        for found_speed in (one, several):
            text = f"{found_speed.tokens_per_second:,.0f} tokens/s, first token in {found_speed.first_token_ms:.1f} ms"
            show(step, f"{text} on {found_speed.device} ({checks.dense}, random weights, no speculation)")
        show(step, f"{several.tokens_per_second / one.tokens_per_second:.2f} times one rank's")
    except MonokernelError as error:
        show(step, f"FAILED: {error}")
        return False
    return True


def _using(engine: Engine, work: Callable[[Engine], _T]) -> _T:
    with engine:
        return work(engine)


def _kernel(engine: Engine) -> KernelBackend:
    backend = loaded_model(engine).backend
    assert isinstance(backend, KernelBackend)
    return backend


def _logits(engine: Engine) -> Tensor:
    """After a prefill, so that both kinds of all-reduce have a part in them."""
    backend, count = _kernel(engine), engine.info.context // 4
    tokens = random.Random(0).choices(range(backend.plan.spec.vocab), k=count + _COMPARED)
    with engine.exclusive():
        return forced_logits(backend.ranks, backend.kernels.single, tokens, backend.prefill, count).cpu()


def _link(engine: Engine) -> str:
    ranks = _kernel(engine).ranks
    assert ranks.link.exchange_seconds is not None
    speed = f"an exchange takes {ranks.link.exchange_seconds * 1e6:.2f} µs through {ranks.link.memory} memory"
    return " ".join([f"passed on {engine.info.device}: {speed}.", *ranks.notes])
