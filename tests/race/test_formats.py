"""The weight formats as lanes. A scripted backend stands in for the kernel."""

from contextlib import closing
from dataclasses import replace

import pytest

from monokernel import Engine
from monokernel.race.abort import Abort
from monokernel.race.track import Track
from tests.support.scripted import SPEC, ScriptedBackend, toy_codec


def engine(backend, weights, stored=None):
    scripted = ScriptedBackend(f"{backend} in {weights}")
    scripted.name = backend
    return Engine(scripted, toy_codec(), replace(SPEC, layer_format=weights), model="m", stored_format=stored)


@pytest.mark.parametrize(
    ("backend", "served", "stored", "lanes"),
    [
        ("monokernel", None, None, {"monokernel": None, "monokernel fp8": "fp8", "monokernel int4": "int4"}),
        ("monokernel", "int4", None, {"monokernel int4": "int4", "monokernel": None, "monokernel fp8": "fp8"}),
        ("monokernel", "int4", "int4", {"monokernel int4": "int4"}),
        ("pytorch", "fp8", None, {"PyTorch eager fp8": "fp8"}),
    ],
)
def test_the_kernel_races_each_format_under_its_name(monkeypatch, backend, served, stored, lanes):
    monkeypatch.setattr("monokernel.race.lanes.find_spec", lambda name: None)
    monkeypatch.setattr(Engine, "load", lambda model, backend, weights, **options: engine(backend, weights))
    with engine(backend, served, stored) as first, closing(Track(first, None)) as track:
        race = track.race(track.request("Hi", 40), lambda event: None, Abort())
    assert [(run.name, run.text) for run in race.lanes] == [(name, f"{backend} in {lanes[name]}") for name in lanes]
    assert race.weights == (stored or "bfloat16")
