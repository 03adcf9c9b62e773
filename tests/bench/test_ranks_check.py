"""The check that a person with several GPUs runs, on two emulated cards."""

import pytest

from monokernel.backends.cuda import link
from monokernel.bench.measure import Workload
from monokernel.bench.ranks_check import Checks, check_ranks
from monokernel.model.presets import SHAPES
from monokernel.weights import sharded
from tests.kernel.emulator import EmulatorRuntime
from tests.support.specs import make_spec

# One shape stands for both, to spare two builds.
CHECKS = Checks("tiny", "tiny", layers=1, context=12, tokens=8, workload=Workload(context=4, tokens=4, runs=1))


@pytest.fixture
def rows(monkeypatch):
    def run():
        shown = []
        return check_ranks(2, None, lambda *row: shown.append(row), CHECKS), shown

    cards = [EmulatorRuntime(sms=1), EmulatorRuntime(sms=1)]
    monkeypatch.setattr("monokernel.backends.cuda.backend.open_cards", lambda count: cards[:count])
    monkeypatch.setattr("monokernel.backends.cuda.probe.probe", lambda: cards[0].gpu)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("monokernel.runtime.engine.check_memory", lambda *_: None)
    monkeypatch.setattr(link, "TEST_ROUNDS", 4)
    monkeypatch.setitem(SHAPES, "tiny", make_spec(32, 64, 2, 2, 32, 100, (0,)))
    return run


def test_it_checks_the_link_the_logits_and_repeats_and_gives_both_speeds(rows, monkeypatch):
    monkeypatch.setenv("MONOKERNEL_LINK", "host")
    passed, shown = rows()
    assert passed, shown
    assert [label for label, _ in shown] == ["Link", "Dense", "Experts", "Repeats", "Speed", "Speed", "Speed"]
    assert "through host memory" in shown[0][1]
    assert ["2 x " in text for _, text in shown[4:6]] == [False, True]


def test_it_finds_ranks_that_agree_with_their_own_prefill_but_hold_the_wrong_heads(rows, monkeypatch):
    cuts = sharded.layer_cuts
    monkeypatch.setattr(sharded, "layer_cuts", lambda spec, index, rank, ranks: cuts(spec, index, 0, ranks))
    passed, shown = rows()
    assert not passed
    assert shown[-1][0] == "Dense"
    assert shown[-1][1].startswith("FAILED: the logits differ from one rank's")
