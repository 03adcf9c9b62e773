"""`monokernel quantise`: error feedback, and the weights that it keeps."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from monokernel import Engine, ModelError, Request
from monokernel.cli import main
from monokernel.learn import int4 as run
from monokernel.quantise import gptq
from monokernel.quantise.at_load import quantise
from monokernel.quantise.on_text import quantise_on_text
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.formats import int4
from monokernel.weights.hub import Source
from monokernel.weights.int4_store import StoredInt4, find_int4
from tests.support.checkpoints import load_weights, save_checkpoint
from tests.support.families import save_case

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MONOKERNEL_INT4", str(tmp_path / "store"))
    monkeypatch.setattr(run, "TOKENS", {"cpu": 512, "cuda": 512})
    monkeypatch.setattr(run, "_LENGTH", 64)
    return tmp_path / "store"


@pytest.fixture
def kept(tiny_model, store, capsys):
    assert main(["quantise", "--model", str(tiny_model)]) == 0
    (file,) = store.glob("*/*")
    assert f"Saved in {file}" in capsys.readouterr().out
    return file


def test_error_feedback_lowers_the_error_of_outputs_only_where_inputs_are_correlated():
    torch.manual_seed(0)
    matrix, mixing = torch.randn(32, 300).bfloat16(), torch.randn(300, 40)
    alone = int4.quantise(matrix, torch.ones(300))
    assert (gptq.quantise(matrix, torch.eye(300)).codes != alone.codes).float().mean() < 0.002  # Ties.
    found = gptq.quantise(matrix, mixing @ mixing.T + torch.eye(300))
    errors = [((each.dequantise().float() - matrix.float()) @ mixing).norm() for each in (found, alone)]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen3_5"])
def test_a_model_keeps_closer_to_itself_on_text_like_its_sample(tmp_path, tiny_model, case):
    weights = load_weights(tiny_model if case == "llama" else save_case(tmp_path / "model", case))
    *sample, unseen = torch.randint(12, (9, 96), generator=torch.Generator().manual_seed(0))
    quantise_on_text(weights, sample, torch.bfloat16, lambda *_: None).save(tmp_path / "kept")

    def logits(each):
        model = Model(each, CPU, torch.float32, 96)
        return model.logits(model.forward(unseen, torch.zeros(cache_shape(model.spec, 96)), 0))

    calibrated, plain = StoredInt4(weights, tmp_path / "kept"), quantise(weights, "int4")
    assert calibrated.spec == plain.spec
    assert (logits(calibrated) - logits(weights)).norm() < 0.8 * (logits(plain) - logits(weights)).norm()


def test_only_int4_of_the_very_same_weights_finds_what_was_kept(tiny_model, tmp_path, kept):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    for format in ("int4", "fp8", None):
        with Engine.load(copy, weights=format, context=64) as engine:
            assert (str(kept) in (engine.info.note or "")) == (format == "int4")
            assert len(engine.generate(Request("Hi", max_tokens=3, ignore_eos=True)).token_ids) == 3
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, copy / "model.safetensors")
    assert find_int4(Source(copy), load_weights(copy)) is None


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda data: data[:-100], "cut off"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "not in version 1"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_its_remedy(tiny_model, kept, edit, named):
    kept.write_bytes(edit(kept.read_bytes()))
    with pytest.raises(ModelError, match=f"{kept.name}.*{named}.*run `monokernel quantise` again"):
        Engine.load(tiny_model, weights="int4")


def test_a_model_with_experts_is_refused_from_its_config(tmp_path, capsys):
    folder = save_checkpoint(tmp_path / "model", "qwen3_moe")
    (folder / "model.safetensors").unlink()
    assert main(["quantise", "--model", str(folder)]) == 1
    assert "has experts" in capsys.readouterr().err
