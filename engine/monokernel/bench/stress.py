"""Hunts for races: decodes many tokens with random cancels, drafts and neighbours.

Every answer must repeat, as far as it got, the one that its seed gave alone and without speculation.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..errors import BackendError
from ..options import MOST_BATCH
from ..request import Request, Result
from ..runtime.engine import Engine
from ..runtime.internals import finish_loading, loaded_model

CONTEXT = 2600  # Answers then cross every change in how attention is split.
_GROUPS = (1, 1, 1, 1, 2, 3, 5, MOST_BATCH)  # Requests sent at once.
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 1.0},
    {"temperature": 0.0, "frequency_penalty": 0.5},
    {"temperature": 1.0, "top_k": 40, "top_p": 0.9},
    {"temperature": 0.7, "min_p": 0.02, "repetition_penalty": 1.1},
]


def stress(engine: Engine, tokens: int, alive: Callable[[], None] = lambda: None) -> str:
    """Says what it did, or raises BackendError. Answers fill the context. It calls `alive` before each group."""
    finish_loading(engine)
    rng, spec = random.Random(0), loaded_model(engine).spec
    assert spec
    fixed: dict[str, Any] = {"prefix_cache": False, "speculate": False, "ignore_eos": True}
    requests = [
        Request(rng.choices(range(spec.vocab), k=length), seed=seed, **fixed, **sampling)
        for seed, sampling in enumerate(_SAMPLING)
        for length in (2, engine.info.context * 7 // 26)
    ]
    cases = [(request, engine.generate(request).token_ids) for request in requests]
    done: Counter[str] = Counter()
    with ThreadPoolExecutor(MOST_BATCH) as pool:
        while done["tokens"] < tokens:
            alive()
            group = [(*rng.choice(cases), random.Random(rng.random())) for _ in range(rng.choice(_GROUPS))]
            for result in pool.map(lambda case: _ask(engine, *case), group):
                cancelled = result.finish_reason == "cancelled"
                done.update(tokens=len(result.token_ids), steps=result.steps, answers=1, cancelled=cancelled)
    return (
        f"{done['tokens']:,} tokens ({done['tokens'] - done['steps']:,} drafted) in {done['answers']:,} answers, "
        f"{done['cancelled']:,} of them cancelled, all repeatable"
    )


def _ask(engine: Engine, request: Request, whole: Sequence[int], rng: random.Random) -> Result:
    flawed = [token if rng.random() < 0.9 else 0 for token in whole]
    variants = request, replace(request, speculate=True), replace(request, speculate=True, prediction=flawed)
    left = rng.choice([0, rng.randrange(50), rng.randrange(2 * len(whole))])
    with engine.stream(rng.choice(variants)) as stream:
        if not left:
            time.sleep(rng.random() / 500)
            stream.cancel()
        for delta in stream:
            if (left := left - len(delta.token_ids)) <= 0:
                stream.cancel()
    assert delta.result
    if delta.result.token_ids != whole[: len(delta.result.token_ids)]:
        raise BackendError(f"an answer with seed {request.seed} differs from the first")
    return delta.result
