import csv
import json

import pytest

from monokernel.bench.race import record
from monokernel.bench.race.results import Race, Run
from monokernel.errors import MonokernelError
from monokernel.server.playground import UiSettings


def run(name, *tokens, rate=10.0):
    times = tuple(0.1 * index for index in range(len(tokens)))
    sizes = tuple(len(token.encode()) for token in tokens)
    return Run(name, "scripted", "CPU", "".join(tokens), times, sizes, 5.0, rate, 1.0)


def race(*lanes):
    return Race("2000-01-01", "model", "CPU", "bfloat16", None, "Hi", 8, 0.0, 0, lanes)


@pytest.mark.parametrize(
    ("other", "token"),
    [("a 🦊 ran", None), ("b", 1), ("a 🦁 ran", 2), ("a 🦊 rat", 3), ("a 🦊", 3), ("a 🦊 ran off", 4), ("", 1)],
)
def test_the_first_difference_is_counted_in_the_first_lanes_tokens(other, token):
    assert run("ours", "a", " 🦊", " ran").first_difference(run("theirs", *other)) == token


def test_speed_ups_are_over_the_slowest_lane_that_has_a_rate():
    result = race(run('fast, "very"', "a", rate=90.0), run("slow", "b", rate=30.0), run("mute", rate=None))
    rows = [
        (row["lane"], row["speed_up"], row["first_different_token"])
        for row in csv.DictReader(result.csv().splitlines())
    ]
    assert rows == [('fast, "very"', "3.0", ""), ("slow", "1.0", "1"), ("mute", "", "1")]
    assert "3.0x" in result.table()


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 2}, "version 2"), ({"lanes": []}, "no lanes"), ({"lanes": [{}]}, "no 'times'")]
)
def test_a_bad_recording_is_refused(tmp_path, change, cause):
    path = tmp_path / "race.json"
    path.write_text(json.dumps(race(run("a", "x")).document() | change))
    with pytest.raises(MonokernelError, match=cause):
        Race.read(path)


def test_a_recording_reads_back_and_holds_no_local_path(tiny_model, tmp_path):
    path = tmp_path / "race.json"
    recorded = record(path, model=tiny_model, max_tokens=6)
    assert Race.read(path) == recorded
    assert recorded.model == tiny_model.name
    assert str(tiny_model.parent) not in path.read_text(encoding="utf-8")
    assert recorded.lanes[-1].backend == "transformers"


def test_an_unwritable_output_is_reported_before_the_model_loads(tmp_path):
    with pytest.raises(MonokernelError, match="Can't write"):
        record(tmp_path / "missing" / "race.json", model=tmp_path / "no-model")


def test_the_shipped_recording_is_a_whole_h100_race():
    shipped = Race.read(UiSettings.recording)
    assert "H100" in shipped.device
    assert shipped.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert list(dict.fromkeys(lane.backend for lane in shipped.lanes)) == ["monokernel", "transformers", "server"]
    assert {"vLLM", "monokernel + learned drafter"} <= {lane.name for lane in shipped.lanes}
    for lane in shipped.lanes:
        by_timestamps = (len(lane.times) - 1) / (lane.times[-1] - lane.times[0])
        assert lane.tokens_per_second == pytest.approx(by_timestamps, rel=0.1)  # The host's clock and the device's.
        assert "def binary_search" in lane.text
