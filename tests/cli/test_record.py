import json
import resource
from dataclasses import replace

import pytest
import torch

from monokernel import Engine, MonokernelError
from monokernel.bench.race.results import Race
from monokernel.paths import STATIC

pytest.importorskip("httpx")
pytest.importorskip("transformers")


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the compiled lane races too, and compiles for a minute")
def test_it_races_the_baselines_and_saves_the_race(cli, tiny_model, tmp_path):
    options = ["--model", tiny_model, "--name", "a tiny model", "--prompt", "Count to ten.", "--max-tokens", 4]
    run = cli("record", *options, tmp_path / "race.json")
    race = json.loads((tmp_path / "race.json").read_text())
    assert (race["model"], race["prompt"]) == ("a tiny model", "Count to ten.")
    assert run.status == 0
    assert all(lane in run.out for lane in ("PyTorch eager", "transformers"))


def test_baselines_can_be_left_out(cli, tiny_model, tmp_path):
    without = ["--without", "compiled", "--without", "transformers"]
    assert cli("record", "--model", tiny_model, "--max-tokens", 4, *without, tmp_path / "race.json").status == 0
    assert len({lane.backend for lane in Race.read(tmp_path / "race.json").lanes}) == 1


@pytest.mark.parametrize(
    ("options", "output", "cause"),
    [
        (["--prompt", "caf\udce9"], "race.json", "The prompt is not UTF-8"),
        (["--name", "caf\udce9"], "race.json", "The name is not UTF-8"),
        ([], "absent/race.json", "there is no folder"),
        ([], "n" * 300, "too long"),
    ],
)
def test_what_could_not_be_saved_is_refused_before_the_race(cli, monkeypatch, tmp_path, options, output, cause):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    (earlier := tmp_path / "race.json").write_text("earlier")
    run = cli("record", *options, tmp_path / output)
    assert (run.status, list(tmp_path.iterdir()), earlier.read_text()) == (1, [earlier], "earlier")
    assert cause in run.err


def test_a_recording_that_outgrows_the_disk_leaves_the_earlier_one(tmp_path):
    race, path = Race.read(STATIC / "race-h100.json"), tmp_path / "race.json"
    earlier = replace(race, model="caf\udce9")
    earlier.save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(MonokernelError, match=r"Can't write .*too large"):
            race.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (Race.read(path), list(tmp_path.iterdir())) == (earlier, [path])
