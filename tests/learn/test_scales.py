"""Distilling the scales of calibrated weights."""

import pytest
import torch
from safetensors.torch import load_file

from monokernel.cli import main
from monokernel.learn import int4 as run
from monokernel.learn import scales
from monokernel.quantise.on_text import quantise_on_text
from monokernel.weights.int4_store import StoredInt4, mixed_spec
from tests.support.checkpoints import load_weights

from .test_int4 import dense_model, logits, quietly

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch, capsys):
    """Runs `quantise` on the CPU, and gives what it said and the tensors that it kept."""

    def quantise(rows):
        monkeypatch.setattr(run, "ROWS", {"cpu": rows})
        assert main(["quantise", "--model", str(tiny_model)]) == 0
        (file,) = (tmp_path / "store").glob("*/*")
        return capsys.readouterr().out, {name: part.clone() for name, part in load_file(file).items()}

    monkeypatch.setenv("MONOKERNEL_INT4", str(tmp_path / "store"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, value in {"TOKENS": {"cpu": 512}, "_LENGTH": 64, "_ROW_LENGTH": 128}.items():
        monkeypatch.setattr(run, name, value)
    monkeypatch.setattr(scales, "_RATE", 0.05)  # So few steps would not settle at the usual rate.
    return quantise


def changed(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, torch.bfloat16) for case in ("llama", "gemma3", "gemma4", "qwen3_5", "latent")]
    + [("llama", torch.float16)],
)
def test_a_model_comes_closer_to_itself_on_text_that_it_was_not_trained_on(
    tmp_path, tiny_model, monkeypatch, case, dtype, device
):
    folder = dense_model(case, tmp_path / "model", tiny_model)
    torch.manual_seed(0)
    monkeypatch.setattr(scales, "_LOGIT_ROWS", 40)
    weights, rows, unseen = load_weights(folder), torch.randint(12, (40, 96), device=device), torch.randint(12, (96,))
    mix, first, second = mixed_spec(weights.spec, {(0, "qkv"), (1, "down")}), tmp_path / "first", tmp_path / "second"
    quantise_on_text(weights, mix, [torch.arange(200)], dtype, quietly).save(first)
    draft, gain = scales.distil_scales(weights, StoredInt4(weights, first), rows, dtype, quietly)
    draft.save(second)

    exact = logits(weights, unseen).log_softmax(1)
    before, after = (
        (exact.exp() * (exact - logits(StoredInt4(weights, file), unseen).log_softmax(1))).sum().item()
        for file in (first, second)
    )
    assert after < 0.9 * before
    assert gain == pytest.approx(1 - after / before, abs=0.15)


def test_the_command_changes_every_layers_scales_and_nothing_else(command):
    (said, plain), (says, distilled) = command(0), command(24)
    assert "not distilled, which needs a GPU" in said
    assert "Distilling its scales on 3,072 more took" in says
    assert changed(plain, distilled) == {name for name in plain if name.endswith(".scales")} - {"head.scales"}


@pytest.mark.parametrize("rate", [100.0, float("nan")])
def test_training_that_does_harm_is_dropped(command, monkeypatch, rate):
    monkeypatch.setattr(scales, "_RATE", rate)
    says, kept = command(4)
    assert "stay as calibrated" in says
    assert not changed(command(0)[1], kept)


def test_a_model_too_large_to_distil_is_still_calibrated(command, monkeypatch):
    monkeypatch.setattr(run, "distillation_bytes", lambda *_: 9 * 10**13)
    says, kept = command(4)
    assert "not distilled, which needs 90" in says
    assert not changed(command(0)[1], kept)


def test_a_run_that_fails_while_distilling_leaves_the_earlier_file(command, tmp_path, tiny_model, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    assert "more took" in command(24)[0]  # So its file differs from what calibration alone would leave.
    (file,) = (tmp_path / "store").glob("*/*")
    earlier = file.read_bytes()
    monkeypatch.setattr(run, "distil_scales", fail)
    assert main(["quantise", "--model", str(tiny_model)]) == 1
    assert [each.read_bytes() for each in file.parent.iterdir()] == [earlier]
