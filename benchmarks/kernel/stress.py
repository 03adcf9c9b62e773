"""Hunts for hangs and races with `monokernel.bench.stress`."""

import argparse
import faulthandler
import time

from monokernel import Engine
from monokernel.bench.stress import CONTEXT, stress
from monokernel.model.presets import SHAPES, shortened
from monokernel.options import MOST_BATCH
from monokernel.runtime.engine import engine_from_weights
from monokernel.runtime.internals import loaded_model
from monokernel.weights.random import RandomWeights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--model", help="real weights in place of a shape, with their drafter if they have one")
    parser.add_argument("--layers", type=int, help="keep only this many, to finish sooner")
    parser.add_argument("--tokens", type=int, default=1_000_000)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--ranks", type=int)
    options = parser.parse_args()
    loading = {"backend": "monokernel", "context": CONTEXT, "max_batch": MOST_BATCH}
    loading |= {"gpus": options.gpus, "ranks": options.ranks}
    if options.model:
        engine = Engine.load(options.model, **loading)
    else:
        weights = RandomWeights(shortened(options.shape, options.layers))
        engine = engine_from_weights(weights, name=options.shape, **loading)
    start, info = time.perf_counter(), engine.info
    done = stress(engine, options.tokens, lambda: faulthandler.dump_traceback_later(60, exit=True))  # On a hang.
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{info.backend} on {info.device}, {info.model} with {len(loaded_model(engine).spec.layers)} layers: {done}; "
        f"{time.perf_counter() - start:.0f} s",
        info.note or "",
    )


if __name__ == "__main__":
    main()
