"""Times variants of the kernel side by side on one card, by the GPU's clock, with random weights.

    python benchmarks/kernel/tune.py qwen2.5-coder-1.5b "" in_flight_kb=48 depth=4,tiles_ahead=2 traced=1 sms=66 nodes=4

A variant sets fields of backends.cuda.tuning.Tuning, or of Gpu (to pose as a smaller card), or `traced`, which
also prints the time of each stage, or `nodes`, which times the multi-token kernel with that many tokens a step, or
`ranks`, which splits the model among that many ranks on the card, or the `delay` of a model with lanes.
"" is the default. Variants with the same checksum round alike, as any number of nodes must.
"""

import argparse
import ast
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from threading import Event

import torch

from monokernel.backends.base import Job
from monokernel.backends.cuda.decoder import Decoder
from monokernel.backends.cuda.plan import multi_token, plan_ranks
from monokernel.backends.cuda.prefill import Prefill
from monokernel.backends.cuda.ranks import Ranks
from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.backends.cuda.sequence import Sequence
from monokernel.backends.cuda.source import decode_program
from monokernel.backends.ngram.proposer import MAX_STEP_TOKENS
from monokernel.bench.memory import release_memory
from monokernel.model.kv import with_kv
from monokernel.model.presets import SHAPES, shortened
from monokernel.quantise.at_load import quantise
from monokernel.reference.cache import stacked_positions
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights


def plan_for(spec, gpu, variant):
    call = ast.parse(f"variant({variant})", mode="eval").body
    settings = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    card = {name: settings.pop(name) for name in vars(gpu) if name in settings}
    traced, nodes, ranks = bool(settings.pop("traced", False)), settings.pop("nodes", 0), settings.pop("ranks", None)
    if "delay" in settings:
        spec = replace(spec, lanes=replace(spec.lanes, delay=settings.pop("delay")))
    plan = replace(plan_ranks(spec, [replace(gpu, **card)], ranks, settings), traced=traced)
    return (multi_token(plan), nodes) if nodes else (plan, 1)


def random_caches(ranks):
    """The same every time."""
    torch.manual_seed(0)
    caches = [cache.normal_() for cache in ranks.empty_caches(ranks.context)]
    for cache in caches if ranks.plan.spec.kv_format else ():  # Some of those bytes are NaN's code.
        for view in stacked_positions(ranks.plan.spec, cache).values():
            for layer in view:
                layer.copy_(torch.randn(layer.shape, device=layer.device))
    return caches


def time_steps(decoder, caches, vocab, position, steps, nodes):
    """Microseconds a step, and a checksum of the tokens chosen at the first `steps` positions."""
    job = Job([index % vocab for index in range(position + steps * nodes)], 1, Sampling(), vocab)
    records = decoder.run([Sequence(job, caches, position, vocab)], nodes)
    checksum = zlib.crc32(str([record.token for record in records[:steps]]).encode())
    return records[-nodes].seconds_since(records[0]) / (steps - 1) * 1e6, checksum


def time_prefills(ranks, positions):
    """Milliseconds for each length, by the host's clock: the median of five."""
    prefill, caches, cells = Prefill(ranks, lambda *_: None), ranks.empty_caches(ranks.context), []
    for length in positions:
        tokens, times = torch.randint(ranks.plan.spec.vocab, (length,)).tolist(), []
        for _ in range(5):
            start = time.perf_counter()
            prefill.run(tokens, caches, 0, Event())
            caches[0].view(-1)[0].item()  # Waits for the GPU.
            times.append(time.perf_counter() - start)
        cells.append(f"{median(times) * 1e3:8.2f}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--positions", default="384", help="comma-separated lengths of context")
    parser.add_argument("--prefill", action="store_true", help="time a prefill of that many positions instead")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--layers", type=int, help="keep only this many, to load sooner")
    parser.add_argument("--weights", choices=("fp8", "int4"))
    parser.add_argument("--kv", choices=("fp8",))
    options = parser.parse_args()
    weights = quantise(RandomWeights(with_kv(shortened(options.shape, options.layers), options.kv)), options.weights)
    spec, runtime = weights.spec, CudaRuntime()
    positions = [int(position) for position in options.positions.split(",")]
    plans = [plan_for(spec, runtime.gpu, variant) for variant in options.variants]
    with ThreadPoolExecutor() as pool:
        list(pool.map(runtime.compile, {decode_program(plan) for plan, _ in plans if not options.prefill}))

    context, loaded = max(positions) + options.steps * MAX_STEP_TOKENS, {}
    cache = f" with an {spec.kv_format} cache" if spec.kv_format else ""
    print(f"{options.shape} in {spec.format or spec.dtype}{cache}, {len(spec.layers)} layers, on {runtime.gpu.name}")
    unit = "Milliseconds to prefill" if options.prefill else "Microseconds a step, and a checksum of the tokens, after"
    print(f"{unit} {options.positions} positions")
    for variant, (plan, nodes) in zip(options.variants, plans, strict=True):
        if options.prefill:
            cells = time_prefills(Ranks(weights, plan, [runtime], context, lambda *_: None), positions)
            release_memory()
            print(*cells, variant or "default", flush=True)
            continue
        if (key := (plan.blocks, plan.ranks, plan.tuning.host_link)) not in loaded:
            loaded[key] = Ranks(weights, plan, [runtime], context, lambda *_: None)
        decoder, cells, stages = Decoder(loaded[key], plan), [], []
        for position in positions:
            fresh = (random_caches(loaded[key]) for _ in range(3))
            runs = (time_steps(decoder, caches, spec.vocab, position, options.steps, nodes) for caches in fresh)
            times, checksums = zip(*runs, strict=True)
            cells.append(
                f"{sorted(times)[1]:7.1f} " + (f"#{checksums[0] % 256:02x}" if len(set(checksums)) == 1 else "RACE")
            )
            if plan.traced:
                stages.append(decoder.last_profile().by_stage())
        print(*cells, variant or "default", flush=True)
        for row in stages:
            parts = (f"{s.name} {s.elapsed:.0f} ({s.hand_off:.0f}/{s.weights:.0f}/{s.working:.0f})" for s in row)
            print("  elapsed (exchange/weights/work):", ", ".join(parts))


if __name__ == "__main__":
    main()
