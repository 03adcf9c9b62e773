import json
from dataclasses import replace

import pytest

from monokernel import Engine
from monokernel.cuda.profile import FINAL_STAGES, LAYER_STAGES
from monokernel.shapes import SHAPES
from tests.cuda.rig import Rig, make_spec
from tests.cuda.twin import TwinRuntime
from tests.support.scripted import SPEC

QUICK = ("--backend", "pytorch", "--context", 8, "--tokens", 4, "--runs", 1)


@pytest.fixture(autouse=True)
def tiny_shape(monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", replace(SPEC, max_positions=64))


def test_json_has_the_figures_and_says_whether_the_weights_are_real(cli, tiny_model):
    shape = json.loads(cli("bench", "--shape", "tiny", "--json", *QUICK).out)
    model = json.loads(cli("bench", "--model", tiny_model, "--json", *QUICK).out)
    assert (shape["real_weights"], model["real_weights"]) == (False, True)
    assert (shape["backend"], shape["context"], shape["tokens"]) == ("pytorch", 8, 4)
    assert all(shape[key] > 0 for key in ("tokens_per_second", "first_token_ms", "peak_memory_bytes"))
    assert shape["device"] != "CPU" or shape["bandwidth_share"] is None


def test_top_p_alone_is_measured_sampled(cli):
    out = cli("bench", "--shape", "tiny", "--top-p", 0.8, *QUICK).out
    assert "temperature 1.0, top_p 0.8" in out
    assert "random weights" in out


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "--model --shape is required"),
        (["--shape", "tiny", "--model", "x"], 2, "not allowed"),
        (["--shape", "tiny", "--tokens", "1"], 2, "2 or more"),
        (["--shape", "gpt-9"], 1, "qwen2.5-coder-1.5b"),
        (["--shape", "tiny", "--min-p", "2"], 1, "min_p is 2.0"),
        (["--shape", "tiny", "--context", "60", "--tokens", "5"], 1, "--context and --tokens"),
        (["--shape", "tiny", "--backend", "pytorch", "--profile"], 1, "--backend is pytorch"),
        (["--shape", "tiny", "--profile", "no-such-folder/a.html"], 1, "folder that exists"),
    ],
)
def test_bad_input_names_its_cause(cli, arguments, status, cause):
    run = cli("bench", *arguments)
    assert (run.status, run.out) == (status, "")
    assert cause in run.err.splitlines()[-1]


def test_profile_traces_the_real_kernel_source(cli, monkeypatch, tmp_path):
    def load(weights, **_):
        return Engine(Rig(make_spec(), TwinRuntime()).backend, None, make_spec(), real_weights=False)

    monkeypatch.setattr(Engine, "_from_weights", load)
    arguments = ["bench", "--shape", "tiny", *QUICK[2:], "--profile", tmp_path / "timeline.json"]
    stages = json.loads(cli(*arguments, "--json").out)["profile"]
    assert [stage["name"] for stage in stages] == [*LAYER_STAGES, *FINAL_STAGES]
    assert all(stage["working"] > 0 for stage in stages)
    assert len(json.loads((tmp_path / "timeline.json").read_text())["data"]) == 2
    assert "hand-off wait" in cli(*arguments).out


@pytest.mark.gpu
def test_on_a_gpu_it_measures_the_kernel_and_its_memory(cli):
    found = json.loads(cli("bench", "--shape", "smollm2-135m", "--tokens", 32, "--runs", 1, "--json").out)
    assert found["backend"] == "monokernel"
    assert found["peak_memory_bytes"] > 2 * SHAPES["smollm2-135m"].parameters_per_token
