"""The self-check, answering before the multi-token kernel is built, and the memory that loading keeps."""

from threading import Event

import pytest
import torch

from monokernel.backends import select
from monokernel.backends.base import Job
from monokernel.backends.cuda import self_check
from monokernel.backends.cuda.backend import KernelBackend
from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.bench.memory import release_memory
from monokernel.errors import BackendError
from monokernel.model.presets import shortened
from monokernel.quantise.at_load import quantise
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights
from tests.support.specs import make_spec

from .rig import Rig, together

SPEC = make_spec(32, 32, 1, 1, 32, 320, (0,))
WARM = Sampling(temperature=2.0, seed=1)


def hooked(runtime, before_multi):
    """`before_multi(program)` gives what is compiled in place of the multi-token kernel."""
    compile = runtime.compile
    runtime.compile = lambda program: compile(before_multi(program) if "kStepTokens = 8" in program.source else program)
    return runtime


def load(runtime):
    return KernelBackend(
        RandomWeights(SPEC), 64, runtime=runtime, max_batch=2, tuning={"fed_tokens": 4, "mailbox_places": 1}
    )


@pytest.mark.parametrize("format", [None, "fp8"])
def test_a_sound_kernel_passes_its_self_check_by_far(make_runtime, format):
    check = Rig(quantise(RandomWeights(make_spec(windows=(0,))), format), make_runtime(), check=True).backend.self_check
    assert 0 < check.error < check.bound / 10


@pytest.mark.parametrize("spoil", [torch.Tensor.neg_, lambda logits: logits.fill_(torch.nan)])
def test_wrong_logits_fail_it(make_runtime, monkeypatch, spoil):
    logits = self_check.forced_logits
    monkeypatch.setattr(self_check, "forced_logits", lambda *arguments: spoil(logits(*arguments)))
    with pytest.raises(BackendError, match=r"failed its self-check.*doctor --report"):
        load(make_runtime())


def test_then_auto_falls_back_and_says_why(make_runtime, monkeypatch):
    runtime, logits = make_runtime(), self_check.forced_logits
    monkeypatch.setattr(self_check, "forced_logits", lambda *arguments: -logits(*arguments))
    monkeypatch.setattr("monokernel.backends.cuda.runtime.CudaRuntime", lambda: runtime)
    monkeypatch.setattr(select, "check_available", lambda name: None)
    backend, note = select.build("auto", RandomWeights(SPEC), 64, None, False, 1)
    assert backend.name == "pytorch"
    assert "Running on PyTorch, not the CUDA kernel: the kernel failed its self-check" in note


def test_answers_begin_on_the_single_token_kernel_and_go_on_unchanged_on_the_other(make_runtime):
    gate = Event()
    try:
        backend = load(hooked(make_runtime(), lambda program: gate.wait(120) and program))
        rig = type("Loaded", (), {"backend": backend})
        jobs = [Job([1, 2, 1], count, WARM, 4, prefix_cache=False, speculate=True) for count in (50, 20)]
        early = together(rig, jobs)
        assert backend.kernels.multi is None
        assert "not cached" in backend.notes[0]
        backend.kernels.single.budget_ns = 0  # Or a GPU would end the answer before the switch.
        stream = backend.decode(jobs[0])
        batches = [next(stream)]
    finally:
        gate.set()
    backend.kernels._coming[0].result()
    batches += stream
    assert [token for batch in batches for token in batch.ids] == early[0]
    assert any(verdict.drafted for batch in batches for verdict in batch.verdicts)
    assert backend.kernels.costs.positions != (0,)
    assert together(rig, jobs) == early


def test_a_late_kernel_that_fails_is_logged_and_answers_go_on(make_runtime, caplog):
    gate = Event()

    def fail(program):
        gate.wait(120)
        raise BackendError("no luck")

    backend = load(hooked(make_runtime(), fail))
    gate.set()
    backend.kernels._coming[0].exception()
    assert sum(len(batch.ids) for batch in backend.decode(Job([1], 3, WARM, 4, speculate=True))) == 3
    assert "without speculation or batches: no luck" in caplog.text


@pytest.mark.gpu
def test_a_load_inside_another_stream_works_from_any_stream():
    expected = Rig(SPEC, CudaRuntime()).generate([1, 2] * 9, 200, WARM)
    with torch.cuda.stream(torch.cuda.Stream()):
        rig = Rig(SPEC, CudaRuntime(), max_batch=2, check=True)
        assert rig.generate([1, 2] * 9, 200, WARM, speculate=True) == expected
    assert rig.generate([1, 2] * 9, 200, WARM) == expected


@pytest.mark.gpu
def test_the_blocks_that_quantising_frees_go_back_to_the_driver():
    """Prefill's graphs keep about a third of this bound. One buffer left in the head's 16-bit block would break it."""

    def idle_bytes():
        release_memory()
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    weights, before = quantise(RandomWeights(shortened("qwen3-coder-30b-a3b", 2)), "int4"), idle_bytes()
    backend = KernelBackend(weights, 4096, speculate=False, max_batch=1)
    assert idle_bytes() - before < 2 * backend.plan.spec.vocab * backend.plan.spec.hidden
