"""Conversations that branch, go on and crowd each other, in a model whose rings wrap."""

import random
from dataclasses import replace

import pytest

from monokernel.request import Sampling
from tests.backends.test_constraint import Slots

from . import crowd
from .rig import Edited, Rig, sharpen_attention
from .test_families import SPLITS
from .test_kv_cache import CASES

END = 66


@pytest.fixture(scope="module")
def rig(make_runtime):
    """The kernel takes every prompt itself, so a prefix that is reused has the bits of one that is not."""
    spec, _, tuning = CASES["rings"]
    weights = Edited(spec, edit_layer=sharpen_attention)
    return Rig(weights, make_runtime(shared_bytes=130_000), 400, 3, **SPLITS | tuning, fed_tokens=400)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(1, 8))])
def test_every_answer_is_the_undisturbed_one(rig, monkeypatch, seed):
    dice, texts, makers, alone = random.Random(seed), [[1] * 24], [], []
    for index in range(9):
        earlier = dice.choice(texts[: 1 + index // 3 * 3][-3:])
        prompt = earlier[: len(earlier) - dice.choice([0, 0, 3, 12])] + dice.choices(range(9), k=2)
        slots = [dice.choice([range(END), range(END), range(0, END, 2), [5]]) for _ in range(20)] * (index % 3 == 1)

        def make(prompt=prompt, slots=slots, index=index):
            guided = {"grammar": Slots(slots), "eos": frozenset([END])} if slots else {}
            return rig.job(prompt, 9, Sampling(2.0, seed=index), logprobs=0 if index % 2 else None, **guided)

        makers.append(make)
        alone += crowd.outcomes(rig, [make()], [0], {})
        texts.append(prompt + [token for token, _ in alone[-1]])

    monkeypatch.setattr(crowd, "CONTEXT", 240)
    crowd.crowd(rig, monkeypatch)
    cached, admit = [], rig.backend.cache.admit
    monkeypatch.setattr(rig.backend.cache, "admit", lambda claim: (admit(claim), cached.append(claim.cached))[0])
    for first in range(0, 9, 3):
        jobs = [replace(make(), prefix_cache=True, speculate=dice.random() < 0.5) for make in makers[first:][:3]]
        assert crowd.outcomes(rig, jobs, [dice.randrange(3) for _ in jobs], {}) == alone[first:][:3]
    assert any(cached)
