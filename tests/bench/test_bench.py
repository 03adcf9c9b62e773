import json
from contextlib import nullcontext
from itertools import repeat

import pytest

from monokernel import BackendError, DeviceLostError, Request
from monokernel.bench import measure as measuring
from monokernel.bench.compare import run_bench
from monokernel.bench.measure import Run, Workload, measure, time_run
from monokernel.bench.report import as_json, as_text
from monokernel.request import Delta, Sampling
from tests.support.scripted import SPEC, ScriptedBackend, scripted_engine

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture(autouse=True)
def without_the_real_device(monkeypatch):
    monkeypatch.setattr("monokernel.bench.compare.release_memory", quiet)
    monkeypatch.setattr("monokernel.bench.compare.streaming_rate", lambda: 1e9)
    monkeypatch.setattr(measuring, "peak_memory", lambda: 1)


def quiet(*_):
    pass


def endless(name="scripted", device="CPU"):
    backend = ScriptedBackend(lambda job: repeat(65), device=device)
    backend.name = name
    return backend


def test_the_rate_leaves_out_the_wait_for_the_first_token(monkeypatch):
    class Replay:
        def stream(self, request):
            # Three tokens, made over 0.5 s, arrive together at 2 s; two more arrive at 3.5 s.
            return nullcontext([Delta("", (1, 2, 3), (1.0, 1.25, 1.5)), Delta("", (4, 5), (2.0, 3.0))])

    monkeypatch.setattr(measuring, "perf_counter", iter([10.0, 12.0, 13.5]).__next__)
    assert time_run(Replay(), Request([1], max_tokens=5)) == Run(tokens_per_second=4 / 2.0, first_token_ms=2000)


def test_figures_are_medians_without_the_warm_up(monkeypatch):
    runs = iter([Run(1, 900), Run(100, 5), Run(700, 7), Run(200, 30)])
    monkeypatch.setattr(measuring, "time_run", lambda engine, request: next(runs))
    with scripted_engine(endless(device=H100)) as engine:
        found = measure(engine, Workload(context=10, tokens=4, runs=3), quiet)
    assert (found.tokens_per_second, found.first_token_ms) == (200, 7)
    # The three timed steps attend to 11, 12 and 13 positions: 2 layers x (key, value) x 2 heads x 16 channels each.
    assert found.bytes_per_token == 2 * (SPEC.parameters_per_token + 12 * 128)
    assert found.bandwidth_share == pytest.approx(found.bytes_per_token * 200 / 3.35e12)


def test_every_run_is_cold_full_length_and_sampled_as_asked():
    backend, sampling = endless(), Sampling(temperature=0.5, top_p=0.8, seed=3)
    with scripted_engine(backend) as engine:
        measure(engine, Workload(context=17, tokens=6, runs=2, sampling=sampling), quiet)
    seen = [(len(job.prompt), job.max_tokens, job.eos, job.prefix_cache, job.sampling) for job in backend.jobs]
    assert seen == [(17, 6, frozenset(), False, sampling)] * 3


def test_a_short_run_gives_no_figure():
    with scripted_engine([65, 66]) as engine, pytest.raises(BackendError, match="2 of its 6"):
        measure(engine, Workload(tokens=6), quiet)


def test_compare_gives_ratios_and_says_that_transformers_ran_less():
    report = run_bench(
        lambda name: scripted_engine(endless(name)), "monokernel", Workload(tokens=100), quiet, compare=True
    )
    found = json.loads(as_json(report))
    sizes = [(lane["backend"], lane["tokens"], len(lane["runs"])) for lane in [found, *found["baselines"]]]
    assert sizes == [("monokernel", 100, 5), ("compiled", 100, 5), ("transformers", 64, 3)]
    for lane in found["baselines"]:
        assert lane["speedup"] == found["tokens_per_second"] / lane["tokens_per_second"]
    assert as_text(report).endswith(
        f"{found['baselines'][1]['speedup']:.2f}x (64 new tokens, median of 3 after a warm-up)"
    )


def test_a_baseline_that_cannot_run_says_why_but_a_lost_gpu_ends_the_benchmark():
    def load_but(error):
        def load(name):
            if name == "compiled":
                raise error
            return scripted_engine(endless(name))

        return load

    report = run_bench(load_but(BackendError("no compiler")), "transformers", Workload(tokens=4), quiet, compare=True)
    assert (report.baselines, report.unavailable) == ([], {"compiled": "no compiler"})
    assert "did not run: no compiler" in as_text(report)
    with pytest.raises(DeviceLostError):
        run_bench(load_but(DeviceLostError("gone")), "pytorch", Workload(tokens=4), quiet, compare=True)
