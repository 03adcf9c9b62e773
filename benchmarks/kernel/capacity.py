"""Shows the context that a model holds on a smaller card: it caps this GPU's memory, loads the model, and fills it.

A ballast takes all but `--gigabytes`, so the loader finds that much free and can't have more. The gigabytes are the
calculator's, which leave 7% of a real card to the driver. It fails if the two disagree, or the context is too short.
"""

import argparse
import random

import torch

from monokernel import Request
from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.model.budget import default_context
from monokernel.model.kv import with_kv
from monokernel.model.memory import gigabytes, kernel_bytes
from monokernel.model.precision import quantised_spec
from monokernel.model.presets import SHAPES
from monokernel.runtime.engine import engine_from_weights
from monokernel.runtime.internals import finish_loading
from monokernel.weights.random import RandomWeights

ANSWER = 64
PAGE = 2 << 20  # The driver's unit.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--gigabytes", type=float, default=24)
    parser.add_argument("--weights")
    parser.add_argument("--kv")
    parser.add_argument("--at-least", type=int, default=0, metavar="TOKENS")
    args = parser.parse_args()
    spec, room = with_kv(quantised_spec(SHAPES[args.shape], args.weights), args.kv), int(args.gigabytes * 1e9)
    expected = default_context(spec.max_positions, lambda tokens: kernel_bytes(spec, tokens), room)
    print(f"By the calculator, {gigabytes(room)} hold {expected:,} tokens")
    # The runtime's streams take 73 MB on an H100. Like the CUDA context, they are the driver's part of a card.
    if not torch.cuda.is_available() or (free := CudaRuntime().free_bytes()) < room:
        raise SystemExit(f"Running it needs a GPU with {gigabytes(room)} free")

    ballast = torch.empty((free - room) // PAGE * PAGE, dtype=torch.uint8, device="cuda")
    options = {"backend": "monokernel", "format": args.weights, "kv": args.kv}
    with engine_from_weights(RandomWeights(SHAPES[args.shape]), name=args.shape, **options) as engine:
        finish_loading(engine)
        context = engine.info.context
        prompt = random.Random(0).choices(range(engine.info.vocab), k=context - ANSWER)
        half = engine.generate(Request(prompt[: context // 2], max_tokens=1))  # The rest must then grow in place.
        full = engine.generate(Request(prompt, temperature=1))
        left = torch.cuda.mem_get_info()[0]
    del ballast
    seconds = (half.first_token_ms + full.first_token_ms) / 1e3
    print(f"Random weights on {engine.info.device}: {full.prompt_tokens + len(full.token_ids):,} tokens held")
    print(f"Prefill {seconds:.1f} s, then {full.tokens_per_second:.0f} tokens/s; {left / 1e6:,.0f} MB left free")
    if abs(context - expected) > 0.01 * expected or context < args.at_least or full.cached_tokens < context // 2:
        raise SystemExit(f"The loader took {context:,} tokens, and the second turn found {full.cached_tokens:,} cached")


if __name__ == "__main__":
    main()
