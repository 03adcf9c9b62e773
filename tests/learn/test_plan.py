from math import prod

import pytest

from monokernel.errors import BackendError
from monokernel.learn.plan import Limits, plan_memory
from monokernel.learn.student import drafter_shape
from monokernel.model.precision import quantised_spec
from monokernel.model.presets import SHAPES
from monokernel.reference.cache import cache_shape

LIMITS = Limits(512, 24, 1024, 20_000_000)


def plan(spec, gigabytes):
    return plan_memory(spec, drafter_shape(spec, 512), 24, LIMITS, gigabytes * 10**9, 2)


@pytest.mark.parametrize("name", SHAPES)
def test_a_plan_stays_within_the_memory_that_is_free(name):
    spec, planned = quantised_spec(SHAPES[name], "int4"), 0
    for gigabytes in (8, 24, 80, 140):
        try:
            made = plan(spec, gigabytes)
        except BackendError:
            assert spec.weight_bytes > gigabytes * 10**9 / 3
            continue
        weights = spec.weight_bytes if made.packed else 2 * spec.parameters
        corpus, planned = made.capacity * 3 * spec.hidden, planned + 1
        assert weights + made.slots * (2 * prod(cache_shape(spec, made.length)) + corpus) < 0.95 * gigabytes * 10**9
    assert planned


def test_too_little_memory_is_an_error_that_names_a_way_out():
    with pytest.raises(BackendError, match=r"Learning needs .* is free; .* --weights int4"):
        plan(SHAPES["qwen2.5-coder-1.5b"], 4)
