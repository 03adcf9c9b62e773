import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from monokernel import BackendError, DeviceLostError, Engine, Request, RequestError
from monokernel.backends.failures import explain
from monokernel.backends.select import default_model
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.scripted import ScriptedBackend


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


@pytest.fixture
def kernel(monkeypatch):
    """A GPU that passes the probe, and a kernel backend that the test supplies."""
    module = SimpleNamespace()
    monkeypatch.setattr("monokernel.backends.cuda.probe.probe", lambda: None)
    monkeypatch.setattr("monokernel.runtime.engine.check_memory", lambda *_: None)
    monkeypatch.setitem(sys.modules, "monokernel.backends.cuda.backend", module)
    return module


def test_without_a_gpu_auto_says_why_and_monokernel_fails_before_any_download(tiny_model, monkeypatch):
    monkeypatch.setattr("monokernel.backends.cuda.probe.probe", raising(BackendError("no GPU; plug one in")))
    engine = Engine.load(tiny_model)
    assert "no GPU; plug one in" in engine.info.note
    assert engine.info.backend == engine.generate(Request("Hi", max_tokens=1)).backend == "pytorch"
    with pytest.raises(BackendError, match="no GPU"):
        Engine.load("./never/looked/at", backend="monokernel")


def test_auto_prefers_the_kernel(tiny_model, kernel):
    kernel.KernelBackend = lambda weights, context, progress, **options: ScriptedBackend(context=context)
    info = Engine.load(tiny_model, context=100).info
    assert (info.backend, info.context, info.note, info.real_weights) == ("scripted", 100, None, True)


@pytest.mark.parametrize(
    ("error", "reason"),
    [(BackendError("heads too wide"), "heads too wide"), (torch.OutOfMemoryError("CUDA"), "too little GPU memory")],
)
def test_a_model_that_the_kernel_refuses_falls_back_only_under_auto(tiny_model, kernel, error, reason):
    kernel.KernelBackend = raising(error)
    assert reason in Engine.load(tiny_model).info.note
    with pytest.raises(BackendError, match=reason):
        Engine.load(tiny_model, backend="monokernel")


def test_a_lost_device_is_no_reason_to_fall_back(tiny_model, kernel):
    kernel.KernelBackend = raising(DeviceLostError("gone"))
    with pytest.raises(DeviceLostError):
        Engine.load(tiny_model)


def test_a_conversion_is_noted(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    info = Engine.load(save_checkpoint(tmp_path, dtype=torch.float16), backend="pytorch").info
    assert (info.weights, info.device) == ("float32", "CPU")
    assert "float16 weights run as float32" in info.note


@pytest.mark.parametrize(("gpu", "model"), [(True, "Qwen2.5-Coder-1.5B-Instruct"), (False, "SmolLM2-135M-Instruct")])
def test_the_default_model_suits_the_machine(monkeypatch, gpu, model):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    assert default_model().endswith(model)


def test_the_default_context_is_the_model_s_own_or_all_that_fits(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert Engine.load(tiny_model, backend="pytorch").info.context == 1024
    folder = shutil.copytree(tiny_model, tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=131_072)
    assert Engine.load(folder, backend="pytorch").info.context == 131_072
    assert Engine.load(folder, backend="transformers").info.context == 32_768
    monkeypatch.setattr("monokernel.backends.pytorch.backend.host_bytes", lambda swap: 10**7)
    info = Engine.load(folder, backend="pytorch").info
    assert 2048 < info.context < 40_000 < info.model_context == 131_072
    assert Engine.load(folder, backend="pytorch", context=40_000).info.context == 40_000


def test_a_backend_that_cannot_batch_says_so(tiny_model):
    info = Engine.load(tiny_model, backend="pytorch", max_batch=3).info
    assert info.max_batch == 1
    assert "decodes 1 at a time, not 3" in info.note


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "tpu"},
        *({"context": context} for context in (1025, 1, 9.5)),
        {"max_queue": -1},
        *({"max_batch": size} for size in (0, 9, True)),
        {"speculate": "no"},
    ],
)
def test_a_wrong_load_option_is_named(tiny_model, options):
    with pytest.raises(RequestError, match=f"^{next(iter(options))} is"):
        Engine.load(tiny_model, **options)


def test_running_out_of_host_memory_is_one_message():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert str(explain(raised.value)).startswith("There is too little memory")


def test_a_dead_cuda_context_is_recognised(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", raising(RuntimeError("CUDA error")))
    assert isinstance(explain(RuntimeError("CUDA error: an illegal memory access")), DeviceLostError)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["monokernel", "pytorch"])
def test_a_context_too_large_for_the_gpu_is_one_message(tmp_path, backend):
    folder = save_checkpoint(
        tmp_path, hidden_size=512, num_key_value_heads=4, num_hidden_layers=32, max_position_embeddings=2**22
    )
    with pytest.raises(BackendError, match="GPU memory"):
        Engine.load(folder, backend=backend, context=2**22)  # 256 GiB of keys and values.
