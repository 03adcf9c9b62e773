"""What needs a process of its own on a GPU: the memory checker, and a fault that takes the context with it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

SETUP = """
from dataclasses import replace
from monokernel.quantise.at_load import quantise
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights
from tests.kernel.rig import CARDS, GPT_OSS, Rig, gpu_as, random_tokens, together
from tests.support.drafters import make_drafter
from tests.support.specs import make_spec, routed_spec
spec = make_spec(552, 1111, 6, 2, 64, 1009, (0, 100), qkv_bias=True, out_bias=True, mlp_bias=True, qk_norm=True)
"""

EVERY_PATH = """
from monokernel.backends.cuda import prefill
prefill.Recorder = lambda: lambda work: work  # Graphs need the caching allocator, which would hide overruns.
sampling = Sampling(temperature=0.8, top_k=30, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
mxfp4 = routed_spec(5, 2, 352, {"format": "mxfp4", "router_bias": True}, hidden=544, heads=6, vocab=1009, **GPT_OSS)
weights = RandomWeights({"experts": routed_spec(37, 5, 333, hidden=552, vocab=1009), "mxfp4": mxfp4}.get(name, spec))
drafter = make_drafter(spec, vocab=300, layer={"intermediate": 512}) if name == "drafter" else None
weights, ranks = quantise(weights, "int4" if name == "int4" else None), 4 if name == "ranks" else None
rig = Rig(weights, gpu_as(card), 400, 3, drafter, ranks=ranks, long_from=320)
assert bool(rig.backend.drafter) == bool(drafter)
for length in (2, 200, 396):
    print(len(rig.generate(random_tokens(spec, length), 4, sampling, logprobs=1)), end=" ")
jobs = [rig.job([1, 2] * n, 6, sampling, vocab=3, speculate=True, prediction=[0, 1, 2] * 5) for n in (1, 99, 197)]
print(*(len(rig.generate(job.prompt, 6, sampling, vocab=3, speculate=True)) for job in jobs), end=" ")
print(*map(len, together(rig, jobs)), end=" ")
"""

A_BLOCK_IS_MISSING = """
from monokernel.errors import DeviceLostError
runtime = gpu_as("gpu")
compile = runtime.compile
runtime.compile = lambda program: compile(replace(program, blocks=program.blocks - program.cooperative))
try:
    Rig(spec, runtime, max_polls=1 << 21).generate([1, 2], 4)
except DeviceLostError as error:
    print(error)
"""

A_RANK_IS_MISSING = """
from monokernel.errors import DeviceLostError
runtime = gpu_as("gpu")
compile = runtime.compile
runtime.compile = lambda program: compile(replace(program, rows=1) if program.name == "decode" else program)
try:
    Rig(spec, runtime, ranks=2, max_polls=1 << 21).generate([1, 2], 4)
except DeviceLostError as error:
    print(error)
"""


def run(script, *launcher, **environment):
    environment = (
        os.environ | environment | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])}
    )
    command = [*launcher, sys.executable, "-c", SETUP + script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, of the CUDA toolkit")
@pytest.mark.parametrize(
    ("weights", "card"),
    [("dense", "small card"), *((name, "gpu") for name in ("dense", "int4", "experts", "mxfp4", "drafter", "ranks"))],
)
def test_memcheck_is_clean(weights, card):
    ours = [word for name in ("decode", "repack", "moe_prefill") for word in ("--kernel-name", f"kns={name}")]
    # CuPy probes the driver with calls that may fail harmlessly.
    launcher = ["compute-sanitizer", "--tool", "memcheck", "--report-api-errors", "no", *ours]
    done = run(f"name, card = {weights!r}, {card!r}" + EVERY_PATH, *launcher, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "4 " * 3 + "6 " * 6 in done.stdout, done.stdout[-2000:] + done.stderr[-2000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-4000:]


def test_an_exchange_that_never_arrives_ends_in_an_error():
    done = run(A_BLOCK_IS_MISSING)
    assert "waited too long for an exchange" in done.stdout, done.stderr[-2000:]


def test_so_does_a_rank_that_never_starts():
    done = run(A_RANK_IS_MISSING)
    assert "waited too long for another rank" in done.stdout, done.stderr[-2000:]
