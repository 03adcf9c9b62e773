"""Random requests in a pool that is too small for them all, with prefill between their steps."""

import random
from collections import Counter
from dataclasses import replace

from monokernel.backends import arena, pool
from monokernel.backends.cuda import turns
from monokernel.request import Sampling

from .rig import random_tokens

CONTEXT = 48


class EveryLayer:
    """In place of a deadline, so that each slice is one layer on any machine."""

    def __init__(self, due, cancelled):
        self._answers = iter([False, True])

    def is_set(self):
        return next(self._answers)


def crowd(rig, monkeypatch):
    """Gives the rig a pool of one short context, full of NaN. Returns a count of what then happens."""
    backend, seen = rig.backend, Counter()
    small = pool.Pool(
        backend.plan.spec,
        CONTEXT,
        backend.ranks.devices,
        backend.cache.pool.arena.dtype,
        0,
        drafter=backend.cache.pool.arena.drafter,
        pause=backend.batch.pause,
    )
    small.arena.allocate(small.arena.total + 2 * small.arena.size(0))  # The recurrent states of two more.
    for buffer in small.arena.buffers:
        buffer.fill_(255)
    park, run = arena.Arena.park, backend.prefill.run
    monkeypatch.setattr(backend.cache, "pool", small)
    monkeypatch.setattr(pool, "GRAIN", 4)
    monkeypatch.setattr(pool, "_LEAST_HEADROOM", 0)
    monkeypatch.setattr(turns, "_Deadline", EveryLayer)
    monkeypatch.setattr(arena.Arena, "park", lambda *args: seen.update(["parked"]) or park(*args))
    monkeypatch.setattr(backend.prefill, "run", lambda *args: seen.update(resumed=args[-1]) or run(*args))
    return seen


def outcomes(rig, jobs, joins, cancels):
    """Each job's tokens with their log-probabilities, as the jobs advance in turn."""
    streams, found, round = {}, [[] for _ in jobs], 0
    while streams or round <= max(joins):
        streams |= {index: rig.backend.decode(job) for index, job in enumerate(jobs) if joins[index] == round}
        for index, stream in list(streams.items()):
            if cancels.get(index) == round:
                stream.close()
            if batch := next(stream, None):
                found[index] += zip(batch.ids, batch.logprobs or [None] * len(batch.ids), strict=True)
            else:
                del streams[index]
        round += 1
    return found


def check_crowded_answers(rig, monkeypatch, seed, count, **options):
    """They are those of each request alone, in a cache that never moves, to the last bit."""
    dice, jobs = random.Random(seed), []
    monkeypatch.setattr(rig.backend.prefill, "chunk_tokens", 8)
    for index in range(count):
        prompt = [20 + token % 4 for token in random_tokens(rig.spec, dice.randint(10, 14), seed + index)]
        scored = {"logprobs": 0} if index % 2 else {}
        jobs.append(rig.job(prompt, dice.randint(24, 30), Sampling(2.0, seed=index), **scored, **options))
    alone = [outcomes(rig, [job], [0], {})[0] for job in jobs]
    seen, most = crowd(rig, monkeypatch), rig.backend.max_batch
    for first in range(0, count, most):
        some = [replace(job, speculate=dice.random() < 0.5) for job in jobs[first : first + most]]
        cancels = {len(some) - 1: dice.randint(8, 14)} if len(some) > 3 else {}
        found = outcomes(rig, some, [0, *(dice.randint(1, 4) for _ in some[1:])], cancels)
        for index, (got, expected) in enumerate(zip(found, alone[first:], strict=False)):
            assert got == (expected[: len(got)] if index in cancels else expected)
    assert not rig.backend.cache.pool.running
    return seen
