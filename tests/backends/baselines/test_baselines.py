"""Both baselines against the PyTorch backend. In FP32 they differ only in the order of sums, so texts are equal."""

import sys
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from monokernel import BackendError
from monokernel.backends.base import Job
from monokernel.backends.baselines.compiled import CompiledBackend
from monokernel.backends.baselines.step import buckets
from monokernel.backends.baselines.transformers import TransformersBackend
from monokernel.backends.pytorch.backend import EagerBackend
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights
from tests.support.scripted import ROUTED_SPECS, SPEC
from tests.support.specs import changed

CPU, CONTEXT = torch.device("cpu"), 400
PLAIN = changed(SPEC, hidden=72, intermediate=136, heads=6, vocab=333, dtype="float32", tied=True)
EVERYTHING = changed(
    PLAIN,
    rope=replace(PLAIN.attention.rope, scale=1.2),
    windows=(0, 7),
    tied=False,
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
    qk_norm=True,
)
SAMPLINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.5, presence_penalty=0.4, frequency_penalty=-0.3),
    Sampling(temperature=1.3, seed=2**63 + 2**31 + 5),
    Sampling(temperature=0.7, top_k=3, seed=1),
    Sampling(temperature=1.0, top_p=0.3, seed=2),
    Sampling(temperature=1.0, min_p=0.4, seed=3),
    Sampling(temperature=2.0, top_k=20, top_p=0.6, min_p=0.05, repetition_penalty=1.2, seed=4),
]


def job(length=9, max_tokens=24, sampling=SAMPLINGS[0], **options):
    """Its vocabulary leaves out the last rows, as a padded embedding does."""
    return Job([7 * index % 333 for index in range(length)], max_tokens, sampling, vocab=250, **options)


def ids(backend, job):
    return [token for tokens in backend.decode(job) for token in tokens.ids]


def assert_same_as_pytorch(backend, weights, device):
    reference = EagerBackend(weights, CONTEXT, device)
    # The longer prompts cross from one bucket to the next, and fill the context.
    jobs = [job(sampling=sampling) for sampling in SAMPLINGS] + [job(1), job(245), job(CONTEXT - 24)]
    for each in jobs:
        assert ids(backend, each) == ids(reference, each), each.sampling
    scored = job(250, 10, logprobs=3)
    for ours, theirs in zip(backend.decode(scored), reference.decode(scored), strict=True):
        assert ours.logprobs[0].chosen == pytest.approx(theirs.logprobs[0].chosen, abs=1e-3)
        assert dict(ours.logprobs[0].top) == pytest.approx(dict(theirs.logprobs[0].top), abs=1e-3)


@pytest.fixture(params=[CompiledBackend, TransformersBackend.of], ids=["compiled", "transformers"])
def build(request):
    """Compiling for the CPU takes a minute a shape, so only one test below does it."""
    if request.param is not CompiledBackend:
        pytest.importorskip("transformers")
    with torch.compiler.set_stance("force_eager"):
        yield lambda weights: request.param(weights, CONTEXT, CPU)


@pytest.mark.parametrize("spec", [PLAIN, EVERYTHING, changed(PLAIN, windows=(5, 5), kv_heads=6)])
def test_it_decodes_as_pytorch_does(build, spec):
    weights = RandomWeights(spec)
    assert_same_as_pytorch(build(weights), weights, CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_really_compiled_it_decodes_as_pytorch_does_and_never_compiles_again(device, monkeypatch):
    # On a CPU, most of the time would go to probing its vector instructions and parsing their headers.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    weights, device = RandomWeights(EVERYTHING), torch.device(device)
    backend = CompiledBackend(weights, CONTEXT, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_pytorch(backend, weights, device)
        assert len(ids(backend, job(eos=frozenset(ids(backend, job())[:1])))) == 1
    times = [time for tokens in backend.decode(job()) for time in tokens.times]
    assert times == sorted(set(times))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "changes", "experts"),
    [
        ("qwen3_moe", {}, {}),
        ("qwen3_moe", {"windows": (7, 7), "dense_layers": {1: 160}}, {"renormalise": False}),
        ("gpt_oss", {"rope": EVERYTHING.attention.rope}, {}),
        ("gpt_oss", {"windows": (0, 0)}, {"format": "mxfp4"}),
    ],
)
def test_transformers_runs_experts_as_pytorch_does(family, changes, experts, device):
    pytest.importorskip("transformers")
    spec = ROUTED_SPECS[family]
    weights = RandomWeights(changed(spec.with_experts(**experts), vocab=333, dtype="float32", **changes))
    device = torch.device(device)
    assert_same_as_pytorch(TransformersBackend.of(weights, CONTEXT, device), weights, device)


def test_the_compiled_lane_declines_experts_by_name():
    with pytest.raises(BackendError, match="does not run mixtures of experts"):
        CompiledBackend(RandomWeights(ROUTED_SPECS["gpt_oss"]), CONTEXT, CPU)


@pytest.mark.gpu
def test_transformers_decodes_as_pytorch_does_on_the_gpu():
    pytest.importorskip("transformers")
    weights, device = RandomWeights(EVERYTHING), torch.device("cuda")
    assert_same_as_pytorch(TransformersBackend.of(weights, CONTEXT, device), weights, device)


def test_an_end_token_is_the_last(build):
    backend = build(RandomWeights(PLAIN))
    sampled = job(sampling=SAMPLINGS[2])
    whole = ids(backend, sampled)
    assert ids(backend, replace(sampled, eos=frozenset({whole[5]}))) == whole[: whole.index(whole[5]) + 1]


def test_a_cancelled_or_closed_job_stops_and_spoils_nothing(build):
    backend = build(RandomWeights(PLAIN))
    expected, threads = ids(backend, job()), threading.active_count()
    cancelled = job(max_tokens=390)
    count = 0
    for _ in backend.decode(cancelled):
        cancelled.cancelled.set()
        count += 1
    assert count < 390
    closed = backend.decode(job(max_tokens=390))
    next(closed)
    closed.close()
    assert threading.active_count() <= threads
    assert ids(backend, job()) == expected


def test_nan_logits_are_an_error_and_the_next_job_works(build):
    class Damaged(RandomWeights):
        def embedding(self, device, dtype):
            return super().embedding(device, dtype).index_fill_(0, torch.tensor([300]), torch.nan)

    backend = build(Damaged(changed(PLAIN, tied=False)))
    expected = ids(backend, job())
    with pytest.raises(BackendError, match="NaN"):
        ids(backend, replace(job(), prompt=[1] * 50 + [300, 1]))
    assert ids(backend, job()) == expected


def test_without_transformers_the_lane_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(BackendError, match="pip install transformers"):
        TransformersBackend.of(RandomWeights(PLAIN), CONTEXT, CPU)


def test_without_a_compiler_the_lane_names_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(BackendError, match=r"C\+\+"):
        CompiledBackend(RandomWeights(changed(PLAIN, hidden=40)), CONTEXT, CPU)


@pytest.mark.parametrize("context", [2, 256, 257, 640, 8192, 32_000, 131_072])
def test_buckets_cover_the_context_with_little_waste(context):
    lengths = buckets(context)
    assert context <= lengths[-1] <= max(256, context + 127)
    assert all(short < long <= 1.5 * short for short, long in pairwise(lengths))
    assert len(lengths) < 25
