"""The pool and the prefix cache, under a stand-in for a backend whose every cached value is a hash of its prefix."""

import random
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from monokernel.backends import arena, pool, prefix_cache
from monokernel.backends.pool import Pool
from monokernel.backends.prefix_cache import PrefixCache, cache_key
from monokernel.model.memory import cache_bytes
from monokernel.reference.cache import stacked_positions
from tests.support.drafters import make_drafter
from tests.support.families import spec_of
from tests.support.specs import make_spec

CPU = torch.device("cpu")
SPEC = make_spec(kv_heads=2)
WINDOWED = replace(make_spec(windows=(6, 0, 6)), rewind=10)
SYSTEM = [1, 2, 3]


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(pool, "GRAIN", 4)
    monkeypatch.setattr(arena, "BOUNCE_BYTES", 2048)
    monkeypatch.setattr(prefix_cache, "WORTHWHILE", 4)


def make(spec=SPEC, context=64, contexts=4, ranks=1, drafter=None, states=0):
    """Its memory begins as NaN."""
    size = arena.Arena(spec, [], torch.bfloat16, drafter).size
    room = int((2 * contexts - 1) * size(context)) + 2 * states * size(0)
    cache = PrefixCache(spec, Pool(spec, context, [CPU] * ranks, torch.bfloat16, room, drafter=drafter))
    for buffer in cache.pool.arena.buffers:
        buffer.fill_(255)
    cache.spec = spec
    return cache


def hashes_of(tokens):
    """For each length, from 0."""
    return torch.tensor(list(accumulate(tokens, lambda last, token: hash((last, token)) % 10**6, initial=0)))


class Request:
    def __init__(self, cache, prompt, answer=(9, 9), reuse=True):
        self.cache, self.prompt, self.text = cache, prompt, [*prompt, *answer]
        self._hashes, self._stack = hashes_of(self.text), ExitStack()
        self._claim = self._stack.enter_context(cache.claim(cache_key(prompt, False), reuse))
        self.own, self.done = None, 0

    @property
    def cached(self):
        return self._claim.cached

    def advance(self, count=1000):
        """Returns whether it got anywhere."""
        if not self.own:
            if not (own := self.cache.admit(self._claim)):
                return False
            self.own, self.done = own, own.filled
            assert self.done < len(self.prompt)
            self.check()
        own, first = self.own, self.done
        while self.done < min(first + count, len(self.text)):
            if self.done >= len(self.prompt) and not self.cache.pool.grow(own, self.done + 1):
                break
            for rank, (view, slot, rows) in enumerate(self._views()):
                view[:, slot(self.done)] = self._hashes[self.done + 1] + rank + rows
            self.done = own.filled = self.done + 1
            own.reached = max(own.reached, self.done)
            for rank, state in enumerate(own.states):
                state.fill_(self._hashes[self.done] * (1 + rank))
            if self.done in own.stops:
                for space, state in zip(self.cache.snapshot_space(own, self.done), own.states, strict=True):
                    space.copy_(state)
            if self.done <= len(self.prompt):
                self.cache.share(own, cache_key(self.text[: self.done], False))
            if self.done >= len(self.prompt) - 1:
                own.coming = None
        return self.done > first

    def check(self):
        for rank, (view, slot, rows) in enumerate(self._views()):
            ringed = view.shape[1] < self.own.capacity
            positions = torch.arange(max(0, self.done - max(self.cache.spec.windows)) * ringed, self.done)
            assert (view[:, slot(positions)] == self._hashes[positions + 1, None] + rank + rows[:, None]).all()
        for rank, state in enumerate(self.own.states):
            assert (state == self._hashes[self.done] * (1 + rank)).all()

    def end(self, fail=False):
        if self.own and fail:
            for state in self.own.states:
                state.fill_(torch.nan)
        elif self.own:
            self.check()
            self.cache.commit(self.own, cache_key(self.text[: self.done], False))
        self._stack.close()
        return self.cached

    def _views(self):
        stacks = [view for cache in self.own.caches for view in stacked_positions(self.cache.spec, cache).values()]
        for stack in [*stacks, *filter(torch.is_tensor, [self.own.attached])]:
            words = stack.flatten(0, -3).view(torch.int32)
            yield (
                words,
                lambda position, slots=words.shape[1]: position % slots,
                100 * torch.arange(len(words))[:, None],
            )


def serve(cache, prompt, answer=(9, 9), reuse=True):
    request = Request(cache, prompt, answer, reuse)
    assert request.advance()
    assert request.done == len(request.text)
    return request.end()


def test_conversations_that_share_a_system_prompt_all_stay_warm():
    cache = make()
    assert [serve(cache, [*SYSTEM, user]) for user in (4, 5, 6)] == [0, 3, 3]
    assert [serve(cache, [*SYSTEM, user, 9, 9, 7]) for user in (6, 4, 5)] == [6, 6, 6]


def test_a_growing_conversation_keeps_to_its_cache_even_if_its_answers_come_back_changed():
    cache = make()
    assert [serve(cache, SYSTEM + [7] * turn) for turn in range(4)] == [0, 3, 4, 5]
    assert len(cache.pool.idle) == 1


def test_the_least_recently_used_is_evicted_once_the_others_have_no_headroom_left():
    cache = make(contexts=1)
    assert [serve(cache, [first] * 29) for first in (1, 2, 1, 3, 1, 2)] == [0, 0, 28, 0, 28, 0]


def test_short_conversations_take_little_and_only_so_many_are_kept():
    cache, firsts = make(context=320, contexts=1), range(20, 20 + pool.MOST_CONVERSATIONS)
    assert [serve(cache, [first, 0]) for first in (*firsts, *firsts, 5, 20)] == [0] * 16 + [1] * 16 + [0, 0]


def bounces(monkeypatch):
    sizes, bounce = [], arena._bounce
    monkeypatch.setattr(
        arena, "_bounce", lambda piece, *rest: sizes.append(piece.source.nbytes) or bounce(piece, *rest)
    )
    return sizes


def test_short_requests_evict_each_other_and_move_nothing(monkeypatch):
    cache, moved = make(), bounces(monkeypatch)
    for first in range(60):
        serve(cache, [first] * (1 + first % 4))
    assert moved == []


def test_a_few_more_are_evicted_where_a_gap_would_take_too_much_moving(monkeypatch):
    def moved_and_kept(limit):
        cache = make(context=400, contexts=1)
        with monkeypatch.context() as patch:
            patch.setattr(pool, "_LEAST_HEADROOM", 0)
            patch.setattr(pool, "_HEADROOM_SHARE", 1000)
            patch.setattr(pool, "MOVED_BYTES", limit)
            for first in (*range(10), 0, 9, 1, 2, 3, 4, 5, 6, 7, 8):  # The two least recently used lie at the ends.
                serve(cache, [first] * 38)
            moved = bounces(patch)
            serve(cache, [77] * 70)
        return sum(moved) // cache_bytes(SPEC, 40), len(cache.pool.idle)

    assert (moved_and_kept(1 << 30), moved_and_kept(0)) == ((8, 9), (0, 8))


def test_a_conversation_cut_back_to_an_earlier_turn_leaves_the_longer_one_warm():
    cache = make()
    assert [serve(cache, prompt) for prompt in ([*SYSTEM, 4, 5], SYSTEM, [*SYSTEM, 4, 5, 9, 9, 6])] == [0, 2, 7]


def test_where_both_do_not_fit_a_branch_takes_its_source():
    cache = make(contexts=1)
    assert [serve(cache, [1] * 40 + [last] * 10) for last in (2, 3, 2)] == [0, 40, 40]


def test_reuse_can_be_turned_off():
    cache = make()
    assert [serve(cache, SYSTEM, reuse=reuse) for reuse in (True, False, True)] == [0, 0, 2]


def test_a_cancelled_prompt_is_continued_in_place():
    cache = make()
    (cancelled := Request(cache, [*SYSTEM, 4, 5])).advance(3)
    cancelled.end()
    assert serve(cache, [*SYSTEM, 6]) == 3
    assert cache.pool.idle == [cancelled.own]


def test_one_conversation_grows_to_fill_the_pool():
    cache = make(context=250, contexts=1)
    serve(cache, [8] * 9)
    serve(cache, SYSTEM, range(247))
    assert cache.pool.arena.free == 0
    assert cache.pool.arena.total - cache_bytes(SPEC, 250) < arena.ALIGNMENT


@pytest.mark.parametrize(("room", "batch", "contexts"), [(0, 1, 1), (3, 1, 2), (6, 8, 3.5), (100, 1, 4), (100, 8, 8)])
def test_the_pool_is_one_context_and_at_most_half_of_the_rest(room, batch, contexts):
    one = cache_bytes(SPEC, 64)
    assert Pool(SPEC, 64, [CPU], torch.bfloat16, room * one, batch).arena.total == contexts * one


def test_requests_that_find_the_pool_full_wait_in_order():
    cache = make(contexts=1)
    first, large, small = (Request(cache, [token] * length) for token, length in ((1, 40), (2, 40), (3, 2)))
    assert [each.advance() for each in (first, large, small)] == [True, False, False]
    first.end()
    assert [each.advance() for each in (small, large, small)] == [False, True, True]


def test_of_answers_that_grow_into_each_other_the_youngest_is_parked_until_there_is_space():
    cache = make(contexts=1)
    older, younger = (Request(cache, [token] * 4, range(50)) for token in (1, 2))
    for _ in range(80):
        older.advance(1)
        younger.advance(1)
    assert (older.done, younger.done, younger.own.offset) == (54, 32, None)
    assert not Request(cache, [3]).advance()
    older.end()
    younger.advance()
    assert younger.done == 54
    younger.end()


@pytest.mark.parametrize("spec", [SPEC, WINDOWED, spec_of("qwen3_5")], ids=["plain", "windowed", "recurrent"])
def test_prompts_that_arrive_together_prefill_their_shared_opening_once(spec):
    cache = make(spec, context=128)
    requests = [Request(cache, [1] * 40 + [user] * 30) for user in (2, 3, 4)]
    stranger = Request(cache, [5] * 9)
    assert [each.advance(8) for each in (*requests, stranger)] == [True, False, False, True]
    for _ in range(12):
        for each in requests:
            each.advance(8)
    assert [each.end() for each in requests] == [0, 40, 40]


def test_one_that_waits_for_a_prefill_goes_on_if_that_is_cancelled():
    cache = make()
    leader, follower = (Request(cache, [1] * 40 + [user]) for user in (2, 3))
    assert (leader.advance(8), follower.advance()) == (True, False)
    leader.end()
    assert follower.advance()
    assert follower.end() == 8


def test_a_windowed_model_goes_back_a_little_and_keeps_an_opening_that_two_have_had():
    cache = make(WINDOWED, context=128)
    assert [serve(cache, [1] * 40 + [user] * 30) for user in (2, 3, 4, 5)] == [0, 0, 40, 40]
    assert serve(cache, [1] * 40 + [5] * 25 + [6]) == 65


@pytest.mark.parametrize(("failed", "reused"), [(False, 30), (True, 12)])
def test_a_state_that_has_gone_past_its_tokens_gives_way_to_a_snapshot(failed, reused):
    cache, text = make(spec_of("qwen3_5")), list(range(40))
    (request := Request(cache, text[:20], text[20:30])).advance()
    request.end(failed)
    assert serve(cache, text) == reused


@pytest.mark.parametrize("contexts", [1, 4])
def test_attaching_a_drafter_forgets_all_and_leaves_space_for_a_whole_context(contexts):
    cache = make(contexts=contexts)
    serve(cache, SYSTEM)
    cache.pool.attach(make_drafter(SPEC).spec)
    assert serve(cache, [*SYSTEM, 4], range(60)) == 0
    (request := Request(cache, [*SYSTEM, 5])).advance(0)
    assert not request.own.attached[:, :, 3:].any() or contexts == 1


@pytest.mark.parametrize("case", ["plain", "windowed", "recurrent", "fp8"])
def test_requests_that_come_grow_and_end_at_random_never_touch_each_other(case, monkeypatch):
    spec = {"windowed": WINDOWED, "recurrent": spec_of("qwen3_5"), "fp8": replace(WINDOWED, kv_format="fp8")}
    spec, dice, parked, reused = spec.get(case, SPEC), random.Random(0), [], 0
    park = arena.Arena.park
    monkeypatch.setattr(arena.Arena, "park", lambda *args: parked.append(park(*args)))
    if case == "recurrent":
        monkeypatch.setattr(arena, "BOUNCE_BYTES", 16_384)
    for contexts, ranks, drafter in ((1, 1, None), (2.2, 2, make_drafter(SPEC).spec)):
        cache, running, texts = make(spec, 90, contexts, ranks, drafter, states=2), [], [[]]
        for _ in range(220):
            if len(running) < 5 and dice.random() < 0.4:
                prompt = (dice.choice(texts[-6:])[: dice.choice([5, 20, 60])] + dice.choices(range(3), k=12))[:60]
                answer = dice.choices(range(3), k=dice.randrange(90 - len(prompt)))
                running.append(Request(cache, prompt, answer, dice.random() < 0.9))
                texts.append(running[-1].text)
            moved = [each.advance(dice.randrange(1, 9)) for each in running]
            # Parking takes a turn, and so does the answer that it makes space for.
            assert not running or any(moved) or any(each.advance(1) for each in running * 2), "all are waiting"
            for each in list(running):
                if each.done == len(each.text) or dice.random() < 0.02:
                    running.remove(each)
                    reused += each.end(fail=dice.random() < 0.1)
            extents = cache.pool.arena.extents
            assert (
                cache.pool.arena.free
                == cache.pool.arena.total - sum(cache.pool.arena.size(each.capacity) for each in extents)
                >= 0
            )
    assert parked
    assert reused > 100
