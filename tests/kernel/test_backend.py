"""Launching, streaming, stopping and failing."""

import time

import pytest
import torch

from monokernel.backends.cuda import timing
from monokernel.errors import BackendError, DeviceLostError
from monokernel.model.memory import cache_bytes, kernel_bytes
from monokernel.request import Sampling
from tests.support.specs import changed, make_spec

from .emulator import EmulatorRuntime
from .rig import Edited, Rig, forced_logits, poisoned_caches, random_tokens

SPEC = make_spec(windows=(0,))
PROMPT = random_tokens(SPEC, 20)
WARM = Sampling(temperature=1.0, repetition_penalty=1.2, frequency_penalty=0.5, seed=3)


@pytest.fixture(scope="module")
def rig(make_runtime):
    return Rig(SPEC, make_runtime(), context=8192)


@pytest.mark.parametrize("others", [0, 20], ids=["in the kernel", "more than the kernel tests"])
def test_any_end_token_ends_the_answer(rig, others):
    answer = rig.generate(PROMPT, 8, WARM)
    eos = frozenset([answer[3], answer[6], *sorted(set(range(answer[3])) - set(answer))[:others]])
    assert rig.generate(PROMPT, 8, WARM, eos=eos) == answer[:4]


def test_an_end_token_inside_the_prompt_ends_nothing(rig):
    after_first = rig.generate(PROMPT[:1], 1, hot := Sampling(temperature=50.0))
    assert len(rig.generate(PROMPT[:3], 4, hot, eos=frozenset(after_first))) == 4


def test_tokens_arrive_while_the_kernel_runs_and_a_cancel_stops_it(rig):
    job = rig.job(PROMPT, 8000, WARM)
    batches = rig.backend.decode(job)
    got = list(next(batches).ids)
    job.cancelled.set()
    got += [token for batch in batches for token in batch.ids]
    assert rig.runtime.idle()
    assert len(got) < 4000
    assert rig.generate(PROMPT, len(got), WARM) == got


def test_closing_the_generator_stops_the_kernel(rig):
    batches = rig.backend.decode(rig.job(PROMPT, 8000))
    next(batches)
    batches.close()
    assert rig.runtime.idle()


def test_a_cancelled_prefill_is_not_taken_for_cached(rig):
    prompt = random_tokens(SPEC, 30, seed=5)
    job = rig.job(prompt, 4)
    job.cancelled.set()
    assert list(rig.backend.decode(job)) == []
    assert [batch.cached for batch in rig.backend.decode(rig.job(prompt, 1, prefix_cache=True))] == [0]


def test_times_rise_on_the_hosts_scale(rig):
    before = time.perf_counter()
    times = [moment for batch in rig.backend.decode(rig.job(PROMPT, 6)) for moment in batch.times]
    assert times == sorted(set(times))
    assert before < times[0] < time.perf_counter()


@pytest.mark.parametrize("added", [1, 3, 40])
def test_a_follow_up_reuses_the_cache_and_matches_a_cold_one(rig, added):
    prompt = random_tokens(SPEC, 20, seed=added + 10)
    follow_up = prompt + rig.generate(prompt, 3) + random_tokens(SPEC, added, seed=2)
    (warm,) = rig.backend.decode(rig.job(follow_up, 1, prefix_cache=True, logprobs=5))
    (cold,) = rig.backend.decode(rig.job(follow_up, 1, logprobs=5))
    assert (warm.cached, cold.cached) == (22, 0)
    assert [value for _, value in warm.logprobs[0].top] == pytest.approx(
        [value for _, value in cold.logprobs[0].top], abs=0.05
    )


def test_logprobs_are_the_models_own_and_change_no_token(rig):
    batches = list(rig.backend.decode(rig.job(PROMPT[:3], 34, WARM, logprobs=2)))
    ids, scores = [t for batch in batches for t in batch.ids], [s for batch in batches for s in batch.logprobs]
    assert ids == rig.generate(PROMPT[:3], 34, WARM)
    table = forced_logits(rig.backend, PROMPT[:3] + ids[:-1])[2:].log_softmax(-1)
    assert [score.chosen for score in scores] == pytest.approx(table[range(34), ids].tolist(), abs=1e-5)
    assert [score.top[0][0] for score in scores] == table.argmax(-1).tolist()


def test_an_answer_may_fill_the_context(make_runtime):
    assert len(Rig(SPEC, make_runtime(), context=23).generate(PROMPT, 3)) == 3


def test_nan_is_an_error_and_the_next_request_works(make_runtime):
    class Poisoned(Edited):
        def embedding(self, device, dtype):
            table = super().embedding(device, dtype)
            table[7, 1] = torch.nan
            return table

    rig = Rig(Poisoned(SPEC), make_runtime())
    before = rig.generate([1, 2], 3)
    for prompt in ([7], [1, 7, 3, 4, 5, 6, 8, 9]):
        with pytest.raises(BackendError, match="NaN"):
            rig.generate(prompt, 3, Sampling(temperature=1.0, top_p=0.5), prefix_cache=True)
    assert rig.generate([1, 2], 3, prefix_cache=True) == before


def test_a_watchdog_gets_short_launches_with_the_same_text():
    guarded, free = (Rig(SPEC, EmulatorRuntime(watchdog=watchdog)) for watchdog in (True, False))
    assert guarded.backend.kernels.single.budget_ns <= 100_000_000
    guarded.backend.kernels.single.budget_ns = 0
    assert guarded.generate(PROMPT[:2], 5, WARM) == free.generate(PROMPT[:2], 5, WARM)
    assert guarded.runtime.launches == 6


def test_an_exchange_that_never_arrives_ends_in_an_error():
    rig = Rig(SPEC, EmulatorRuntime(), max_polls=300)
    rig.runtime.absent_block = 1
    with pytest.raises(DeviceLostError, match="waited too long for an exchange"):
        rig.generate(PROMPT, 2)


@pytest.mark.parametrize(("layers", "fix"), [(2, "shorter --context"), (50_000, "smaller model")])
def test_too_little_memory_is_refused_before_loading(layers, fix):
    spec = changed(SPEC, windows=(0,) * layers)
    with pytest.raises(BackendError, match=f"not enough GPU memory.*{fix}"):
        Rig(spec, EmulatorRuntime(memory_bytes=700 << 20), context=1 << 20)


def test_the_default_context_is_all_that_fits_also_if_loading_takes_more_than_was_counted(monkeypatch):
    fits = kernel_bytes(SPEC, 5120)
    assert Rig(SPEC, EmulatorRuntime(), context=None).backend.context == SPEC.max_positions
    runtime = EmulatorRuntime(memory_bytes=fits)
    assert Rig(SPEC, runtime, context=None).backend.context == 5120
    monkeypatch.setattr(runtime, "free_bytes", iter([fits, (192 << 20) + cache_bytes(SPEC, 3072)]).__next__)
    assert Rig(SPEC, runtime, context=None).backend.context == 3072


def test_a_profile_accounts_for_the_whole_token(rig):
    profile = rig.backend.profile(40)
    stages = profile.by_stage()
    assert profile.duration.shape == (rig.backend.plan.blocks, len(stages)) == (len(profile.start), 7)
    assert (profile.duration >= profile.hand_off + profile.weights).all()
    assert profile.hand_off[:, 2:].min() > 0
    assert sum(stage.elapsed for stage in stages) == pytest.approx((profile.start + profile.duration).max())


def test_the_mailboxes_go_to_their_fastest_place_and_the_text_is_the_same(make_runtime, monkeypatch):
    rig = Rig(SPEC, make_runtime(), context=16, mailbox_places=3)
    decoder, text, tried = rig.backend.kernels.single, rig.generate([1, 2], 4), []

    def seconds(*_):
        tried.append(decoder.mailboxes[0].data_ptr())
        return (2, 1, 3)[len(tried) - 1]

    monkeypatch.setattr(timing, "step_seconds", seconds)
    timing.place_mailboxes(decoder, poisoned_caches(rig.backend), SPEC.vocab, 3)
    assert len(set(tried)) == 3
    assert decoder.mailboxes[0].data_ptr() == tried[1]
    assert rig.generate([1, 2], 4) == text
