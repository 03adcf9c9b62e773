import json

import numpy as np
import pytest

from monokernel import BackendError
from monokernel.backends.cuda.profile import Profile, stages_of
from monokernel.bench.timeline import figure, save, states_at, states_of, trace
from monokernel.model.spec import Mlp
from tests.support.scripted import scripted_engine
from tests.support.specs import make_spec, routed_spec


def even_profile(blocks, layers, routed=False):
    """Stages of 10 µs, with 2 waiting for blocks and 3 for weights. Each block starts 1 µs after the one before."""
    stages = stages_of(routed_spec(4, 2, 32, windows=(0,) * layers) if routed else make_spec(windows=(0,) * layers))
    start = np.arange(blocks)[:, None] + 10.0 * np.arange(len(stages))
    return Profile(stages, start, *(np.full_like(start, time) for time in (10, 2, 3)))


def test_each_moment_shows_what_that_block_was_doing():
    states = states_at(profile := even_profile(2, 1), np.array([0.5, 2.5, 5.5, 19, 70.5]))
    blocks, weights = "waiting for other blocks", "waiting for weights"
    assert [[states_of(profile)[state] for state in row] for row in states] == [
        [blocks, weights, "qkv", "attention", "no work"],
        ["no work", blocks, weights, "attention", "sampling"],
    ]


@pytest.mark.parametrize("routed", [False, True])
def test_a_whole_gpu_s_figure_is_small_and_valid(routed):
    plot = figure(even_profile(132, 30, routed))
    assert ("router" in plot["layout"]["coloraxis"]["colorbar"]["ticktext"]) == routed
    assert len(json.dumps(plot)) < 400_000
    assert plot["data"][1]["x0"] == pytest.approx(15 * (60 if routed else 50), abs=1)
    pytest.importorskip("plotly.graph_objects").Figure(plot)  # Raises on an unknown property.


def test_the_middle_layer_is_found_after_a_dense_one():
    spec = routed_spec(4, 2, 32, windows=(0,) * 4)
    stages = stages_of(spec.with_ffns([Mlp(64), *[spec.experts] * 3]))
    start = 10.0 * np.arange(len(stages))[None]
    plot = figure(Profile(stages, start, *(np.full_like(start, time) for time in (10, 2, 3))))
    assert (plot["data"][1]["x0"], 500 * plot["data"][1]["dx"]) == pytest.approx((110, 60), abs=1)
    assert plot["layout"]["xaxis2"]["title"]["text"].startswith("Layer 2.")


def test_the_page_is_self_contained_and_its_title_is_text(tmp_path):
    pytest.importorskip("plotly")
    save(even_profile(2, 1), tmp_path / "timeline.html", "<a href='x'>model</a>")
    page = (tmp_path / "timeline.html").read_text(encoding="utf-8")
    assert "<script src" not in page
    assert "\\u0026lt;a href" in page or "&lt;a href" in page


def test_other_backends_refuse_by_name():
    with scripted_engine() as engine, pytest.raises(BackendError, match="this one is scripted"):
        trace(engine, 8)
