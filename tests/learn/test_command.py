import json
import re

import pytest

from monokernel.cli import main
from monokernel.errors import UnsupportedError
from monokernel.learn.subject import open_subject
from monokernel.learn.trainer import Trainer
from monokernel.weights.drafter_files import read_training
from monokernel.weights.drafter_store import load_drafter, store
from monokernel.weights.hub import Source
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.families import CASES, save_case
from tests.support.laneformer import save_laneformer


@pytest.fixture
def learn(tiny_model, capsys):
    def run(*arguments, minutes=0.001):
        status = main(["learn", "--model", str(tiny_model), "--minutes", str(minutes), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_ctrl_c_keeps_the_best_so_far_and_a_second_run_goes_on_from_it(learn, monkeypatch):
    step = Trainer.step

    def interrupted(trainer, *arguments):
        if trainer.steps == 2:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        status, out, _ = learn(minutes=10)
    (folder,) = store().iterdir()
    assert (status, read_training(folder).steps) == (130, 2)
    assert f"Saved in {folder}" in out

    status, out, err = learn()
    assert status == 0
    assert f"Going on from {folder}" in err
    assert re.search(r"wrote [\d,]+ tokens .* tokens a step", err)
    assert read_training(folder).steps == (2 if "did not beat it" in out else 5)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]


def test_another_models_drafter_is_replaced_only_when_asked(learn, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_text("a = 1\n")
    output = tmp_path / "new/drafter"
    assert learn("--output", output, "--compact", "--code", tmp_path / "src")[0] == 0
    assert not store().exists()
    edit_json(output / "config.json", monokernel={"version": 1, "model": "other", "identity": "0"})
    status, _, err = learn("--output", output)
    assert status == 1
    assert "was learnt for other" in err
    assert learn("--output", output, "--fresh")[0] == 0
    assert json.loads((output / "config.json").read_text())["monokernel"]["model"] != "other"


def test_it_never_writes_over_a_model(learn, tiny_model):
    status, _, err = learn("--output", tiny_model, "--fresh")
    assert status == 1
    assert "holds a model that `learn` did not make" in err


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("qwen2", "fp8"),
        ("qwen3", "int4"),
        ("mistral", None),
        ("qwen3_moe", None),
        ("gpt_oss", "fp8"),
        ("qwen3_5", "int4"),
        ("gemma4", None),
        ("glm4_moe_lite", None),
    ],
)
def test_each_family_and_format_gives_a_drafter_that_loads(learn, tmp_path, family, weights):
    model = (save_case if family in CASES else save_checkpoint)(tmp_path / family, family)
    status, _, err = learn("--model", model, *(["--weights", weights] if weights else []))
    assert status == 0, err
    (folder,), subject = store().iterdir(), open_subject(model)
    assert load_drafter(Source(folder), "", subject.stored, subject.origin.identity).spec.taps in ((0, 1), (1, 2))


def test_a_model_with_lanes_is_refused(tmp_path):
    save_laneformer(tmp_path)
    with pytest.raises(UnsupportedError, match="lanes"):
        open_subject(tmp_path)
