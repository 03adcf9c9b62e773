"""Decodes many tokens with random cancels. Every answer must repeat its seed's first one, as far as it got."""

import argparse
import faulthandler
import random
import time
from dataclasses import replace

from monokernel import Engine, Request
from monokernel.shapes import SHAPES
from monokernel.weights import RandomWeights

CONTEXT = 2600  # Answers cross every change in how attention is split.
SAMPLING = [
    {"temperature": 1.0},
    {"temperature": 0.0, "frequency_penalty": 0.5},
    {"temperature": 1.0, "top_k": 40, "top_p": 0.9},
    {"temperature": 0.7, "min_p": 0.02, "repetition_penalty": 1.1},
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--layers", type=int, help="keep only this many, to finish sooner")
    parser.add_argument("--tokens", type=int, default=1_000_000)
    options = parser.parse_args()
    spec, rng = SHAPES[options.shape], random.Random(0)
    spec = replace(spec, layers=options.layers or spec.layers, windows=spec.windows[: options.layers])
    engine = Engine._from_weights(RandomWeights(spec), name=options.shape, backend="monokernel", context=CONTEXT)
    requests = [
        Request(rng.choices(range(spec.vocab), k=length), seed=seed, prefix_cache=False, **sampling)
        for seed, sampling in enumerate(SAMPLING)
        for length in (2, 700)
    ]
    expected = [engine.generate(request).token_ids for request in requests]

    tokens = answers = cancelled = 0
    start = time.perf_counter()
    while tokens < options.tokens:
        faulthandler.dump_traceback_later(60, exit=True)  # A hang.
        request, whole = rng.choice(list(zip(requests, expected, strict=True)))
        left = rng.choice([0, rng.randrange(50), rng.randrange(2 * len(whole))])
        with engine.stream(request) as stream:
            if not left:
                time.sleep(rng.random() / 500)
                stream.cancel()
            for delta in stream:
                if (left := left - len(delta.token_ids)) <= 0:
                    stream.cancel()
        got = delta.result.token_ids
        if got != whole[: len(got)]:
            raise SystemExit(f"Answer {answers} differs from the first with seed {request.seed}")
        tokens, answers, cancelled = tokens + len(got), answers + 1, cancelled + (len(got) < len(whole))
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{engine.info.backend} on {engine.info.device}, {options.shape} with {spec.layers} layers: {tokens:,} tokens "
        f"in {answers:,} answers, {cancelled:,} of them cancelled, all repeatable; {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
