"""Which lanes race. A scripted backend stands in for the kernel."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from monokernel import Engine
from monokernel.bench.race.abort import Abort
from monokernel.bench.race.entrants import Entrants
from monokernel.bench.race.track import Track
from monokernel.model.precision import quantised_spec
from monokernel.weights.hub import Source
from monokernel.weights.int4_store import mixed_spec
from tests.support.hub import COMMIT
from tests.support.scripted import ROUTED_SPECS, SPEC, ScriptedBackend, toy_codec
from tests.support.specs import changed


def engine(backend, weights, stored=None, *, speculate=False, max_batch=1, note=None):
    """Each answer says how it was made."""
    scripted = ScriptedBackend(lambda job: f"{weights} {job.speculate}", speculate=speculate, max_batch=max_batch)
    scripted.name = backend
    spec = changed(SPEC, layer_format=weights)
    return Engine(
        scripted, toy_codec(), spec, model="m", stored_format=stored, note=note, source=Source(Path(), COMMIT)
    )


@pytest.fixture
def race(monkeypatch):
    """Returns the race, the options of each engine that it loaded, and its events."""

    def run(served, **forced):
        loads, events = [], []

        def load(model, revision, backend, weights, speculate, max_batch, **options):
            loads.append((revision, weights, speculate, max_batch))
            return engine(backend, weights, **{"speculate": speculate, **forced})

        monkeypatch.setattr("monokernel.bench.race.entrants.find_spec", lambda name: None)
        monkeypatch.setattr(Engine, "load", load)
        with served, closing(Track(served, None)) as track:
            return track.race(track.request("Hi", 40), events.append, Abort()), loads, events

    return run


@pytest.mark.parametrize(
    ("backend", "served", "stored", "lanes"),
    [
        ("monokernel", None, None, {"monokernel": None, "monokernel fp8": "fp8", "monokernel int4": "int4"}),
        ("monokernel", "int4", None, {"monokernel int4": "int4", "monokernel": None, "monokernel fp8": "fp8"}),
        ("monokernel", "int4", "int4", {"monokernel int4": "int4"}),
        ("monokernel", "q4_k", "q4_k", {"monokernel": "q4_k"}),
        ("pytorch", "fp8", None, {"PyTorch eager fp8": "fp8"}),
    ],
)
def test_the_kernel_races_each_format_under_its_name(race, backend, served, stored, lanes):
    result, _, _ = race(engine(backend, served, stored))
    assert [(run.name, run.text) for run in result.lanes] == [(name, f"{lanes[name]} False") for name in lanes]
    assert result.weights == (stored or "bfloat16")


def test_calibrated_k_types_race_as_int4_beside_the_other_formats():
    scripted, spec = ScriptedBackend(lambda job: "", speculate=False), mixed_spec(SPEC, "q4_k", {(0, "down")})
    scripted.name = "monokernel"
    with Engine(scripted, toy_codec(), spec, model="m") as served:
        names = [lane.name for lane in Entrants(served, None, without=("pytorch", "compiled", "transformers")).lanes]
    assert names == ["monokernel int4", "monokernel", "monokernel fp8"]


def test_one_format_also_races_with_speculation_on_the_same_copy(race):
    result, loads, _ = race(engine("monokernel", None, speculate=True, max_batch=4))
    assert [(run.name, run.text, run.weights, run.speculation, run.batch) for run in result.lanes] == [
        ("monokernel", "None False", "bfloat16", False, 1),
        ("monokernel + speculation", "None True", "bfloat16", True, 1),
        ("monokernel in a batch of 4", "None False", "bfloat16", False, 4),
        ("monokernel fp8", "fp8 False", "fp8", False, 1),
        ("monokernel fp8 + speculation", "fp8 True", "fp8", True, 1),
        ("monokernel int4", "int4 False", "int4", False, 1),
    ]
    assert loads == [(COMMIT, "fp8", True, 1), (COMMIT, "int4", False, 1)]


@pytest.mark.parametrize(
    ("served", "lanes"),
    [
        (None, ["", " + speculation", " fp8", " fp8 + speculation", " int4"]),
        ("int4", [" int4", " int4 + speculation", "", " fp8"]),
    ],
)
def test_mxfp4_experts_race_in_every_format_and_without_the_compiled_lane(monkeypatch, served, lanes):
    monkeypatch.setattr("monokernel.bench.race.entrants.find_spec", lambda name: True)
    backend, spec = ScriptedBackend(device="GPU"), ROUTED_SPECS["gpt_oss"]
    backend.name = "monokernel"
    spec = quantised_spec(spec.with_experts(format="mxfp4"), served)
    with Engine(backend, toy_codec(), spec, stored_format="mxfp4") as routed:
        entrants = Entrants(routed, None)
    assert [lane.name for lane in entrants.lanes] == [*(f"monokernel{lane}" for lane in lanes), "transformers"]
    assert entrants.absent == ["PyTorch compiled does not run mixtures of experts"]


@pytest.mark.parametrize(("stored", "races"), [(None, True), ("fp8", False), ("bfloat16 from Q4_K_M", False)])
def test_transformers_races_a_newer_family_only_if_it_is_stored_unquantised(monkeypatch, stored, races):
    monkeypatch.setattr("monokernel.bench.race.entrants.find_spec", lambda name: True)
    spec = replace(quantised_spec(SPEC, "fp8"), softcap=30.0)
    with Engine(ScriptedBackend(), toy_codec(), spec, stored_format=stored) as served:
        entrants = Entrants(served, None)
    assert ("transformers" in [lane.name for lane in entrants.lanes]) == races
    assert ("transformers runs this model only unquantised" in entrants.absent) != races


def test_a_quantised_engine_is_its_own_stacked_lane(race):
    result, _, _ = race(engine("monokernel", "int4", speculate=True))
    assert [run.name for run in result.lanes if run.speculation] == ["monokernel int4 + speculation"]


def test_a_copy_that_cannot_speculate_fails_that_lane_rather_than_run_it_plain(race):
    result, _, events = race(engine("monokernel", None, speculate=True), speculate=False, note="No room.")
    assert [event["message"] for event in events if event["type"] == "failed"] == ["No room."]
    assert [run.name for run in result.lanes if run.weights == "fp8"] == ["monokernel fp8"]


def test_a_lane_is_named_for_a_learned_drafter_only_if_it_ran_with_one(race):
    served = engine("monokernel", None, speculate=True)
    served.info = replace(served.info, drafter="a folder")
    result, _, _ = race(served)  # Its copies find none.
    names = ["monokernel + learned drafter", "monokernel fp8 + speculation"]
    assert [run.name for run in result.lanes if run.speculation] == names
