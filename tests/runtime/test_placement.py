"""--gpus and --ranks, from the options to the kernel backend's door."""

import sys
from types import SimpleNamespace

import pytest
import torch

from monokernel import BackendError, Engine, ModelError, Request, RequestError
from monokernel.model.memory import kernel_bytes
from monokernel.model.placement import Placement, cards_needed, gpu_counts
from monokernel.model.presets import SHAPES
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.scripted import ScriptedBackend

CARD = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def kernel(monkeypatch):
    """Four cards, and a kernel backend that keeps the options it was given."""

    def backend(weights, context, progress, **options):
        module.options, built = options, ScriptedBackend(context=context or 1024)
        built.name, built.device = "monokernel", CARD
        return built

    module = SimpleNamespace(KernelBackend=backend)
    monkeypatch.setattr("monokernel.backends.cuda.probe.probe", lambda: None)
    monkeypatch.setattr("monokernel.runtime.engine.check_memory", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setitem(sys.modules, "monokernel.backends.cuda.backend", module)
    return module


@pytest.mark.parametrize(
    ("asked", "gpus", "ranks", "device"),
    [
        ({"gpus": 2}, 2, 2, f"2 x {CARD}"),
        ({"ranks": 4}, 1, 4, f"{CARD} as 4 ranks"),
        ({"gpus": 2, "ranks": 4}, 2, 4, f"2 x {CARD} as 4 ranks"),
    ],
)
def test_the_kernel_gets_the_counts_and_every_answer_names_them(tiny_model, kernel, asked, gpus, ranks, device):
    with Engine.load(tiny_model, **asked) as engine:
        info, result = engine.info, engine.generate(Request("Hi", max_tokens=1))
    assert (kernel.options["gpus"], kernel.options["ranks"]) == (info.gpus, info.ranks) == (gpus, ranks)
    assert (info.device, result.device, info.peak_bandwidth) == (device, device, gpus * 3350e9)
    assert ("for testing" in (info.note or "")) == (ranks > gpus)


@pytest.mark.parametrize("asked", [{"gpus": 2}, {"ranks": 2}])
def test_auto_never_drops_them(tiny_model, kernel, monkeypatch, asked):
    def refuse(*args, **options):
        raise BackendError("not here")

    kernel.KernelBackend = refuse
    with pytest.raises(BackendError, match="not here"):
        Engine.load(tiny_model, **asked)
    monkeypatch.setattr("monokernel.backends.cuda.probe.probe", refuse)
    with pytest.raises(BackendError, match=r"s 2 needs the CUDA kernel.*not here"):
        Engine.load("./never/looked/at", **asked)


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        ({"gpus": 3}, RequestError, "gpus is 3; use one of 1, 2, 4, 8"),
        ({"gpus": True}, RequestError, "gpus is True"),
        ({"ranks": 0}, RequestError, "ranks is 0"),
        ({"gpus": 4, "ranks": 2}, RequestError, "each of the 4 GPUs needs one"),
        ({"gpus": 2, "backend": "pytorch"}, RequestError, "--gpus 2 needs the monokernel backend"),
        ({"gpus": 8}, BackendError, "PyTorch sees 4"),
    ],
)
def test_wrong_counts_are_refused_before_the_model_is_looked_for(kernel, asked, error, message):
    with pytest.raises(error, match=message):
        Engine.load("./never/looked/at", **asked)


def test_a_model_that_cannot_be_split_is_refused_before_its_weights_are_read(tmp_path, kernel):
    (save_checkpoint(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(RequestError, match="Counts that work: 1, 2, 4"):
        Engine.load(tmp_path, ranks=8)
    edit_json(tmp_path / "config.json", hidden_act="relu")
    with pytest.raises(ModelError, match="leave out --gpus 2"):
        Engine.load(tmp_path, gpus=2)


def test_lanes_are_ranks_on_any_count_of_cards():
    spec = SHAPES["laneformer-2b"]
    assert gpu_counts(spec) == [1, 2, 4, 8]
    assert Placement(2).ranks_for(spec) == 8
    for ranks in (1, 4):
        with pytest.raises(RequestError, match="8 lanes"):
            Placement(ranks=ranks).rank_spec(spec)


def test_a_card_holds_the_whole_embedding_and_its_copy_of_a_kv_head():
    spec = SHAPES["qwen2.5-coder-7b"]  # It has 4 KV heads of 128 channels, in 28 layers.
    assert Placement().card_bytes(spec, 1000) == kernel_bytes(spec, 1000)
    table = 2 * spec.vocab * spec.hidden
    beyond_its_part = Placement(4).card_bytes(spec, 2) - (spec.weight_bytes - table) / 4
    assert table + 0.6e9 < beyond_its_part < table + 1e9
    assert Placement(ranks=4).card_bytes(spec, 1000) == pytest.approx(kernel_bytes(spec, 1000), rel=1e-6)
    on_4, on_8 = (Placement(n).card_bytes(spec, 2000) - Placement(n).card_bytes(spec, 1000) for n in (4, 8))
    assert on_4 == on_8 == pytest.approx(1000 * 28 * 2 * 128 * 2, rel=0.05)


@pytest.mark.parametrize(("gigabytes", "cards"), [(180, 1), (80, 2), (24, 8), (16, None)])
def test_how_many_cards_would_do(gigabytes, cards):
    assert cards_needed(SHAPES["llama-3.3-70b"], 4096, gigabytes * 10**9) == cards
