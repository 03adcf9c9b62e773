"""Routed models in the kernel, against PyTorch in FP32."""

from dataclasses import replace

import pytest
import torch

from monokernel.backends.base import Job
from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.errors import BackendError
from monokernel.model.presets import shortened
from monokernel.quantise.at_load import quantise
from monokernel.reference import experts
from monokernel.request import Sampling
from monokernel.weights.random import RandomWeights
from tests.support.specs import routed_spec

from .rig import GPT_OSS, TOLERANCE, Edited, Rig, random_tokens, recording, sharpen_attention, together

CLOSE_SCORES = 0.08  # Scores spread by about 1, and rounding moves them as it does the logits.


def kernels_choices(rig, tokens, prefilled, monkeypatch):
    """The logits from `prefilled`, and [layer][position] the experts that prefill and the kernel chose."""
    backend, chosen = rig.backend, [[] for _ in range(len(rig.spec.layers))]
    run_layer = backend.prefill._layer

    def watched(index, cache, start, count, *halves):
        run_layer(index, cache, start, count, *halves)
        if index < len(rig.spec.layers) - 1 and rig.spec.layers[index].experts:
            chosen[index] += backend.prefill._ranks[0].experts.chosen[:count].tolist()

    with monkeypatch.context() as patch:
        patch.setattr(backend.prefill, "_layer", watched)
        patch.setattr(backend.kernels.single, "budget_ns", 0)
        sequence, logits = recording(backend, Job(tokens, 1, Sampling(), rig.spec.vocab), prefilled)
        while not sequence.done:
            backend.routed.zero_()
            backend.kernels.single.start([sequence])
            while backend.kernels.single.running:
                backend.kernels.single.collect()
            for layer, counts in zip(chosen, backend.routed, strict=True):
                layer.append(counts.nonzero().flatten().tolist())
    return logits, chosen


def worst_error(rig, tokens, prefilled, monkeypatch):
    """Rounding may swap two experts with nearly equal scores. So the reference checks each choice, then follows it."""
    got, chosen = kernels_choices(rig, tokens, prefilled, monkeypatch)
    route, layers = experts.route, (each for each, layer in zip(chosen, rig.spec.layers, strict=True) if layer.experts)

    def following(spec, layer, x):
        ids, known = route(spec, layer, x)[0].clone(), next(layers)
        ids[-len(known) :] = torch.tensor(known)  # Prefill leaves out the last layer's MLP.
        scores = torch.nn.functional.linear(x, layer.router, layer.router_bias)
        best = scores.gather(1, ids)
        assert (best.amin(1) > scores.scatter(1, ids, -torch.inf).amax(1) - CLOSE_SCORES).all()
        return ids, best.softmax(1) if spec.renormalise else scores.softmax(1).gather(1, ids)

    with monkeypatch.context() as patch:
        patch.setattr(experts, "route", following)
        want = rig.reference_logits(tokens, prefilled)
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).max())


def sharpen(index, layer):
    sharpen_attention(index, layer)
    if layer.router_bias is not None:
        layer.router_bias.mul_(5)  # Or losing it would pass for rounding.


def sharp(spec, format=None):
    return quantise(Edited(spec, edit_layer=sharpen), format)


CASES = {
    "padded, more experts than lanes, not renormalised": (
        sharp(routed_spec(37, 5, 45, {"renormalise": False}, hidden=72, qk_norm=True)),
        {"sms": 5},
        {},
    ),
    "gpt-oss, fewer experts than blocks, sinks across splits": (
        sharp(routed_spec(4, 2, 96, {"format": "mxfp4", "router_bias": True}, hidden=96, heads=6, **GPT_OSS)),
        {"sms": 6},
        {"short_splits": 2, "split_tiles": 1, "long_from": 32},
    ),
    "fp8 in fp16, streamed through a small ring": (
        sharp(routed_spec(3, 2, 330, hidden=608, dtype="float16", mlp_bias=True), "fp8"),
        {"sms": 2, "shared_bytes": 62_000},
        {"resident_registers": 0, "prefetch_slots": 4, "count_arrivals": True},
    ),
    "dense layers first and between, of two widths": (
        sharp(routed_spec(5, 2, 70, windows=(0, 0, 9, 0, 0), dense_layers={0: 200, 2: 200, 3: 64}), "int4"),
        {},
        {"prefetch_slots": 2},
    ),
    "int4, one expert a token, asynchronous copies": (
        sharp(routed_spec(6, 1, 130, hidden=160), "int4"),
        {"capability": (8, 6), "shared_bytes": 62_000},
        {"portable_prefetch_slots": 3},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_pytorch(make_runtime, monkeypatch, case):
    weights, limits, tuning = CASES[case]
    rig = Rig(weights, make_runtime(**limits), **tuning)
    assert worst_error(rig, random_tokens(rig.spec, 3), 0, monkeypatch) < TOLERANCE[rig.spec.dtype]
    assert worst_error(rig, random_tokens(rig.spec, 35, seed=1), 31, monkeypatch) < 2 * TOLERANCE[rig.spec.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "format"), [("qwen3-coder-30b-a3b", None), ("qwen3-coder-30b-a3b", "fp8"), ("gpt-oss-20b", None)]
)
def test_so_do_published_shapes_with_two_layers(monkeypatch, shape, format):
    spec = shortened(shape, 2)
    rig = Rig(quantise(RandomWeights(spec), format), CudaRuntime(), context=2300)
    for first, end in ((0, 150), (2000, 2100)):
        assert worst_error(rig, random_tokens(spec, end), first, monkeypatch) < TOLERANCE["bfloat16"]


class Loaded(Edited):
    """Equal scores in the second layer, and a token that spoils everything."""

    def layer(self, index, device, dtype):
        layer = super().layer(index, device, dtype)
        layer.router.mul_(index != 1)
        return layer

    def embedding(self, device, dtype):
        table = super().embedding(device, dtype)
        table[66, 1] = torch.nan
        return table


@pytest.fixture(scope="module")
def rig(make_runtime):
    spec = routed_spec(9, 3, 32, {"router_bias": False}, hidden=32, heads=1, vocab=67, **GPT_OSS)
    return Rig(Loaded(spec, edit_layer=sharpen_attention), make_runtime(), 100, 8)


def test_choices_are_counted_and_ties_go_to_the_lower_ids(rig):
    rig.backend.routed.zero_()
    rig.generate([1], 10, Sampling(temperature=1e6), vocab=66)
    varied, tied = rig.backend.routed.tolist()
    assert tied == [10] * 3 + [0] * 6
    assert sum(varied) == 30
    assert sum(map(bool, varied)) > 5


def test_drafts_and_neighbours_change_no_token_and_nan_harms_no_other(rig):
    warm = Sampling(temperature=2.0, seed=1)
    jobs = [rig.job([token % 4 for token in random_tokens(rig.spec, n, n)], 12, warm, vocab=4) for n in (2, 9, 30)]
    alone = [together(rig, [job])[0] for job in jobs]
    drafting = [replace(job, speculate=True) for job in jobs]
    assert any(verdict.drafted for batch in rig.backend.decode(drafting[2]) for verdict in batch.verdicts)
    *texts, failed = together(rig, [*drafting, rig.job([1, 66], 5)], joins=[0, 0, 1, 1])
    assert texts == alone
    assert "NaN" in str(failed)


def test_nan_in_a_prefilled_prompt_is_an_error(rig):
    with pytest.raises(BackendError, match="NaN"):
        rig.generate([1, 66, 3, 4, 5, 6, 8, 9], 3)


def test_a_profile_has_the_router(rig):
    stages = rig.backend.profile(20).by_stage()
    assert [stage.name for stage in stages][2:5] == ["output", "router", "gate and up"]
    assert stages[3].hand_off > 0
