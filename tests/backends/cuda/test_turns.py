"""How prefill and running answers share the device, by a clock that only their work moves."""

from itertools import pairwise
from threading import Event
from types import SimpleNamespace

import pytest
import torch

from monokernel.backends.cuda import turns
from monokernel.backends.prefix_cache import Conversation, cache_key

LAYERS, CHUNK = 28, 100


class Device:
    """Stands in for the clock, prefill, the batch and the prefix cache."""

    chunk_tokens = CHUNK

    def __init__(self, layer_ms, answers):
        self.now, self.layer_seconds, self.layers, self.chunks = 1.0, layer_ms / 1e3, 0, []
        self.sequences = [SimpleNamespace(served_at=self.now) for _ in range(answers)]
        self.pause = self.share = lambda *_: None

    def perf_counter(self):
        return self.now

    def run(self, ids, caches, start, stop, read_taps, snapshots, long_rope, resume):
        assert resume == bool(self.layers), "a chunk has the buffers to itself"
        while self.layers < LAYERS:
            if stop.is_set():
                return 0
            self.now, self.layers = self.now + self.layer_seconds, self.layers + 1
        self.layers = 0
        self.chunks.append(int(ids[0]))
        return len(ids)


def rotate(monkeypatch, layer_ms, step_ms, answers, prompts):
    """Prefills three chunks of each prompt. Returns the device, and the times of the first answer's tokens."""
    monkeypatch.setattr(turns, "time", device := Device(layer_ms, answers))
    shared, texts = turns.PrefillTurns(device, None, device, device), [[index] * 3 * CHUNK for index in range(prompts)]
    runs = [
        shared.run(Conversation([torch.empty(0)]), text, cache_key(text, False), len(text), False, Event())
        for text in texts
    ]
    times = [device.now]
    while runs:
        runs = [run for run in runs if next(run, None)]
        device.now += step_ms / 1e3 * bool(answers)
        times.append(device.now)
        for each in device.sequences:
            each.served_at = device.now
    return device, times


@pytest.mark.parametrize("prompts", [1, 3])
@pytest.mark.parametrize("layer_ms", [0.5, 3, 12])
def test_an_answer_waits_for_one_slice_and_both_get_on(monkeypatch, layer_ms, prompts):
    device, times = rotate(monkeypatch, layer_ms, 4, 2, prompts)
    assert max(later - earlier for earlier, later in pairwise(times)) < 0.05
    assert 0.6 < prompts * 3 * LAYERS * layer_ms / 1e3 / (times[-1] - times[0]) < 0.85
    assert device.chunks == [*range(prompts)] * 3


def test_slow_steps_do_not_starve_a_prefill(monkeypatch):
    _, times = rotate(monkeypatch, 2, 60, 1, 1)
    assert times[-1] - times[0] < 3.5 * 3 * LAYERS * 0.002


def test_a_lone_prompt_stops_only_between_chunks(monkeypatch):
    _, times = rotate(monkeypatch, 12, 4, 0, 1)
    assert len(times) == 1 + 3
