"""Measures the longest pause in a running answer while another request's long prompt is prefilled.

It fails if that is over the target, or if either text is not what it is alone.
"""

import argparse
import random
import time
from itertools import pairwise

from monokernel import Request
from monokernel.model.presets import SHAPES
from monokernel.runtime.engine import engine_from_weights
from monokernel.runtime.internals import finish_loading
from monokernel.weights.random import RandomWeights

TARGET_MS = 50
FIXED = {"temperature": 1, "seed": 0, "prefix_cache": False, "speculate": False}


def measure(engine, prompt_tokens, most_tokens):
    """Prints the figures, and returns the longest pause in ms. The running answer has at most `most_tokens`."""
    long = Request(random.Random(0).choices(range(engine.info.vocab), k=prompt_tokens), max_tokens=2, **FIXED)
    engine.generate(long)  # Libraries set themselves up for each new size.
    alone = engine.generate(long)
    with engine.stream(Request([1, 2, 3], max_tokens=most_tokens, **FIXED)) as running:
        ids, arrivals = list(next(running).token_ids), [time.perf_counter()]
        newcomer, first = engine.stream(long), len(ids)
        for delta in running:
            ids += delta.token_ids
            arrivals.append(time.perf_counter())
            if newcomer.prefilled == prompt_tokens:
                break
    beside = list(newcomer)[-1].result
    same = engine.generate(Request([1, 2, 3], max_tokens=len(ids), **FIXED)).token_ids == tuple(ids)
    if not same or beside.token_ids != alone.token_ids:
        raise SystemExit("A text changed with its neighbour")
    pause = 1e3 * max(later - earlier for earlier, later in pairwise(arrivals))
    rate = (len(ids) - first) / (arrivals[-1] - arrivals[0])
    print(f"{engine.info.model}, random weights, {engine.info.backend} on {engine.info.device}")
    print(
        f"First token of {prompt_tokens:,}: {alone.first_token_ms:,.0f} ms alone, {beside.first_token_ms:,.0f} beside"
    )
    print(f"The running answer meanwhile: {rate:,.1f} tokens/s, and a longest pause of {pause:,.1f} ms")
    if engine.info.max_batch == 1:
        print(f"This backend runs one request at a time, so the long prompt waited {beside.queued_ms:,.0f} ms for it")
    elif len(ids) == most_tokens:
        raise SystemExit("The answer ended before the prefill; raise --answer")
    return pause


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, nargs="?", default="qwen2.5-coder-1.5b")
    parser.add_argument("--prompt", type=int, default=30_000, help="the long prompt's tokens")
    parser.add_argument("--answer", type=int, default=8000, help="the running answer's most tokens")
    parser.add_argument("--weights")
    args = parser.parse_args()
    weights, context = RandomWeights(SHAPES[args.shape]), max(args.prompt, args.answer) + 3
    with engine_from_weights(weights, name=args.shape, format=args.weights, context=context) as engine:
        finish_loading(engine)
        if measure(engine, args.prompt, args.answer) > TARGET_MS and engine.info.max_batch > 1:
            raise SystemExit(f"That is over the target of {TARGET_MS} ms")


if __name__ == "__main__":
    main()
