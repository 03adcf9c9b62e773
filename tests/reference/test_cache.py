"""A conversation's cache in the reference: any capacity, rings for windowed layers, and FP8."""

from dataclasses import replace
from itertools import pairwise
from math import prod

import pytest
import torch

from monokernel.backends.base import Job
from monokernel.backends.baselines.compiled import CompiledBackend
from monokernel.backends.baselines.transformers_model import build_model
from monokernel.backends.pytorch.backend import EagerBackend
from monokernel.errors import BackendError, ModelError
from monokernel.model.kv import earliest_cut, kv_note, ring_positions, with_kv
from monokernel.model.memory import MOST_SNAPSHOTS, cache_bytes
from monokernel.model.presets import SHAPES
from monokernel.reference import attention
from monokernel.reference.cache import cache_shape, context_of, copy_prefix, stacked_positions
from monokernel.reference.fp8_cache import narrow, widen
from monokernel.reference.model import Model
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights
from tests.kernel.rig import Edited, sharpen_attention
from tests.support.families import spec_of
from tests.support.specs import make_spec

CPU = torch.device("cpu")
TEXT = torch.randint(256, (150,), generator=torch.Generator().manual_seed(0))
RINGED = {  # Each ring has 44 slots.
    "some layers": make_spec(heads=4, kv_heads=2, windows=(20, 0, 7, 20), sinks=True, rewind=8),
    "every layer": make_spec(windows=(20, 20), rewind=8),
    "two shapes": replace(spec_of("gemma4"), rewind=8),
}
SPECS = RINGED | {"plain": make_spec(), "latent": spec_of("glm4_moe_lite"), "recurrent": spec_of("qwen3_5")}
each_format = pytest.mark.parametrize("kv", [None, "fp8"])


def model_of(spec, edit=sharpen_attention):
    return Model(Edited(spec, edit_layer=edit), CPU, torch.float32, len(TEXT))


def empty(spec, context=150):
    return torch.zeros(cache_shape(spec, context))


def logits(model, cache, *edges):
    """Of the text from the first edge to the last, in those chunks."""
    chunks = [model.forward(TEXT[start:end], cache, start) for start, end in pairwise(edges)]
    return model.logits(torch.cat(chunks))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@each_format
@pytest.mark.parametrize("case", SPECS)
def test_a_cache_knows_its_capacity_and_takes_the_bytes_that_are_promised(case, kv):
    spec = with_kv(SPECS[case], kv)
    for context in (1, 43, 44, 45, 1000):
        cache = torch.empty(cache_shape(spec, context), dtype=torch.bfloat16)
        held = sum(view.nbytes for view in stacked_positions(spec, cache).values())
        assert context_of(spec, cache) == context
        assert held + 4 * spec.state_values * (1 + MOST_SNAPSHOTS) == cache_bytes(spec, context)
        assert 0 <= cache.nbytes - held - 4 * spec.state_values <= 2 * context * (case == "every layer")


def test_fp8_halves_a_cache_and_rings_nearly_halve_gpt_osss():
    qwen, oss = SHAPES["qwen3-coder-30b-a3b"], SHAPES["gpt-oss-20b"]
    assert 2 * prod(cache_shape(with_kv(qwen, "fp8"), 90_000)) == 48 * 2 * 4 * 128 * 90_000
    assert 2 * prod(cache_shape(oss, 131_072)) == 12 * 2 * 2 * 8 * 64 * (131_072 + 128 + 4096 + 16)


@each_format
@pytest.mark.parametrize("case", RINGED)
def test_rings_change_no_logit_however_the_text_is_cut_into_chunks(case, kv):
    spec = with_kv(RINGED[case], kv)
    whole = replace(spec, rewind=spec.max_positions)
    assert (ring_positions(spec), ring_positions(whole)) == (44, 0)
    for edges in ((0, 150), (0, 30, 43, 44, 45, 46, 60, 87, 88, 89, 140, 150)):
        assert torch.equal(*(logits(model_of(each), empty(each), *edges) for each in (spec, whole)))


@pytest.mark.parametrize("reached", [28, 29, 100])
def test_a_cache_goes_on_from_its_earliest_cut_and_not_from_far_before(reached):
    spec = RINGED["some layers"]
    model, cut = model_of(spec), earliest_cut(spec, reached)
    assert cut == (reached > 28) * (reached - 8)

    def error_from(length):
        expected = logits(model, cache := empty(spec), 0, 150)[length : length + 4]
        logits(model, cache, 0, reached + 7)  # As a step's drafts do.
        return error(logits(model, cache, length, length + 4), expected)

    assert error_from(max(cut, 1)) < 1e-5
    assert not cut or reached < 44 or error_from(cut - 16) > 1e-2


@each_format
@pytest.mark.parametrize("case", SPECS)
def test_a_copy_of_any_capacity_goes_on_as_its_source_would(case, kv):
    spec = with_kv(SPECS[case], kv)
    model = model_of(spec)
    for length, capacities in ((30, (32, 150)), (30, (150, 40)), (100, (110, 150))):
        source, target = (empty(spec, capacity).fill_(torch.nan) for capacity in capacities)
        logits(model, source.zero_(), 0, length)
        copy_prefix(spec, source, target, length)
        assert torch.equal(*(logits(model, cache, length, length + 2) for cache in (source, target)))


def test_a_layer_without_a_window_never_wraps():
    with pytest.raises(IndexError, match="position 8 does not fit"):
        logits(model_of(SPECS["plain"]), empty(SPECS["plain"], 8), 0, 8, 9)


@pytest.mark.parametrize("case", SPECS)
def test_fp8_costs_a_few_hundredths_also_when_widened_a_head_at_a_time(case, monkeypatch):
    spec = with_kv(SPECS[case], "fp8")
    found = logits(model_of(spec, None), empty(spec), 0, 100, 150)
    assert 1e-3 < error(found, logits(model_of(SPECS[case], None), empty(SPECS[case]), 0, 150)) < 0.25
    monkeypatch.setattr(attention, "WIDENED_VALUES", 1)
    assert error(logits(model_of(spec, None), empty(spec), 0, 100, 150), found) < 1e-3


def test_fp8_saturates_and_keeps_nan():
    found = widen(narrow(torch.tensor([1e4, -470, 17, 19, 2**-9, torch.nan])), torch.float32)
    expected = torch.tensor([448, -448, 16, 20, 2**-9, torch.nan])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_large_biases_in_slow_channels_are_kept_out_of_an_fp8_cache():
    def plant(index, layer):
        queries, keys = layer.qkv_bias[:256].view(2, 2, 64), layer.qkv_bias[256:384].view(2, 64)
        queries[..., -6:], keys[:, -6:] = 8, torch.tensor([300.0, -136, 72, -200, 104, 36])

    rope = SHAPES["qwen2.5-coder-1.5b"].attention.rope
    exact = make_spec(head_dim=128, qkv_bias=True, rope=rope)
    centred, raw = with_kv(exact, "fp8"), replace(exact, kv_format="fp8")
    expected, *found = (
        logits(model_of(spec, plant), empty(spec), 0, 150)
        for spec in (exact, replace(centred, kv_format=None), centred, raw)
    )
    assert error(found[0], expected) < 1e-3
    assert error(found[1], expected) < error(found[2], expected) / 2
    assert ("biases" in kv_note(centred), kv_note(exact), kv_note(with_kv(make_spec(), "fp8"))) == (True, None, None)


@each_format
def test_drafts_change_no_text_on_the_cpu(kv):
    spec = with_kv(RINGED["some layers"], kv)
    backend = EagerBackend(RandomWeights(spec), 128, CPU)

    def answer(**options):
        job = Job(TEXT[:30].tolist(), 70, Sampling(1.0, seed=1), spec.vocab, prefix_cache=False, logprobs=0, **options)
        batches = list(backend.decode(job))
        drafted = sum(each.verdicts[0].drafted for each in batches)
        return [(each.ids[0], each.logprobs[0].chosen) for each in batches], drafted

    expected, _ = answer()
    found, drafted = answer(speculate=True, prediction=[(at % 7 > 0) * id for at, (id, _) in enumerate(expected, 1)])
    assert found == expected
    assert 20 < drafted < 65


def test_what_has_no_fp8_cache_says_so():
    weights = RandomWeights(with_kv(make_spec(), "fp8"))
    with pytest.raises(BackendError, match="no FP8 cache"):
        CompiledBackend(weights, 64, CPU)
    with pytest.raises(BackendError, match="no FP8 cache"):
        build_model(weights, CPU, torch.float32, None)
    with pytest.raises(ModelError, match="kv is 'int8'"):
        with_kv(make_spec(), "int8")
