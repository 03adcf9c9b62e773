"""The KV cache in the kernel: FP8, windowed layers' rings, and caches of different capacities in one launch."""

from dataclasses import replace

import pytest
import torch

from monokernel.backends.cuda.decoder import Decoder
from monokernel.backends.cuda.sequence import Sequence
from monokernel.backends.ngram.proposer import CERTAIN, PRIOR_RATES
from monokernel.errors import BackendError
from monokernel.model.kv import ring_positions, with_kv
from monokernel.model.spec import Rope
from monokernel.reference import attention
from monokernel.reference.cache import as_stored, cache_shape, read_positions, recurrent_state, stacked_positions
from monokernel.reference.model import Model
from monokernel.request import Sampling
from tests.support.drafters import make_drafter
from tests.support.families import spec_of
from tests.support.specs import make_spec

from .rig import TOLERANCE, Edited, Rig, Widened, random_tokens, sharpen_attention
from .test_families import DELTA, FP16, LATENT, SPLITS

NOISE = Sampling(temperature=1e6, seed=1)


def mixed(*layers, **changes):
    """A layer for each (heads, channels, window), with slow pairs in RoPE. A ring has 44 slots."""
    own = []
    for heads, channels, window in layers:
        rope = Rope(tuple(1e7 ** (-2 * pair / channels) for pair in range(channels // 2)))
        own.append(make_spec(32, 32, heads, 1, channels, 67, (window,), rope=rope, **changes))
    return replace(own[0], layers=tuple(spec.layers[0] for spec in own), rewind=8)


# The spec, the cache's format, and the tuning. The emulator's builds are slow, so CI takes only the first two.
CASES = {
    "fp8": (mixed((2, 128, 20), (1, 256, 20), (2, 128, 0), qkv_bias=True), "fp8", {"bundles": False}),
    "rings": (mixed((1, 32, 0), (1, 32, 20), (1, 32, 1), **FP16), None, {"bundles": True}),
    "fp8 bundles": (mixed((2, 64, 20), (1, 96, 3), (2, 64, 0), sinks=True, **FP16), "fp8", {"bundles": True}),
    "fp8 latent": (spec_of("deepseek_v3", **FP16 | LATENT), "fp8", {}),
    "fp8 hybrid": (spec_of("qwen3_5", **FP16 | DELTA), "fp8", {}),
    "fp8 heads of 160 and 512": (mixed((1, 160, 20), (1, 512, 0), v_norm=True), "fp8", {}),
    "fp8 with a drafter": (mixed((2, 32, 20), (2, 32, 20)), "fp8", {}),
    "wide rings": (mixed((1, 256, 20), (2, 128, 7)), None, {"bundles": False}),
}


@pytest.fixture(
    scope="module", params=[pytest.param(case, marks=[pytest.mark.gpu] * (n > 1)) for n, case in enumerate(CASES)]
)
def rig(request, make_runtime):
    spec, kv, tuning = CASES[request.param]
    drafter = make_drafter(spec, vocab=spec.vocab) if "drafter" in request.param else None
    weights = Edited(with_kv(spec, kv), edit_layer=sharpen_attention)
    return Rig(weights, make_runtime(shared_bytes=130_000), 400, 3, drafter, **SPLITS | tuning)


def begun(rig, job, prefilled, capacity):
    """A sequence in a cache of its own, where all that is not yet written is NaN, and the logits that it will leave."""
    device, dtype = rig.runtime.device, getattr(torch, rig.backend.dtype)
    cache = torch.full(cache_shape(rig.spec, capacity), -1, dtype=torch.int16, device=device).view(dtype)
    recurrent_state(rig.spec, cache).zero_()
    if prefilled:
        rig.backend.prefill.run(job.prompt[:prefilled], [cache], 0, job.cancelled)
    logits = torch.full((len(job.prompt) + job.max_tokens - 1 - prefilled, rig.spec.vocab), torch.nan, device=device)
    return Sequence(job, [cache], prefilled, rig.spec.vocab, logits), logits


@pytest.mark.parametrize(("first", "count"), [(0, 3), (42, 4), (62, 3), (306, 4)], ids=str)
def test_logits_are_the_references_from_the_same_cache(rig, monkeypatch, first, count):
    """At the start; where a ring wraps; where a window's start does; and after many laps.

    Two sums that differ in their last bit may round to FP8 codes a tenth apart. So the reference checks what the
    kernel stored, and then reads that.
    """
    tokens, device = random_tokens(rig.spec, first + count), rig.runtime.device
    sequence, found = begun(rig, rig.job(tokens, 1), first, len(tokens))
    cache = sequence.cache
    state = recurrent_state(rig.spec, cache).clone()
    rig.backend.kernels.single.run([sequence])
    recurrent_state(rig.spec, cache).copy_(state)
    stored = []

    def compare(view, start, new):
        stored.append((read_positions(view, start, start + count).float(), as_stored(new, view).float()))

    monkeypatch.setattr(attention, "write_positions", compare)
    model = Model(Widened(rig.weights, cache.dtype), device, torch.float32, len(tokens))
    expected = model.logits(model.forward(torch.tensor(tokens[first:], device=device), cache, first))
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2 * TOLERANCE[rig.spec.dtype]
    assert len(stored) == sum(layer.mixer.cached_values > 0 for layer in rig.spec.layers)
    for own, other in stored:
        torch.testing.assert_close(own, other, rtol=0.13, atol=0.06)
        assert not rig.spec.kv_format or (own == other).float().mean() > 0.7


def test_trees_and_a_neighbour_of_another_capacity_change_no_bit(rig, monkeypatch):
    for module in ("ngram.proposer", "cuda.sequence_buffers"):  # Equal chances make bushy trees.
        monkeypatch.setattr(f"monokernel.backends.{module}.PRIOR_RATES", (CERTAIN // 3,) * len(PRIOR_RATES))
    assert ring_positions(rig.spec) in (0, 44)
    prompt = [token % 3 for token in random_tokens(rig.spec, 80)]
    jobs = [rig.job(prompt[:length], 14, NOISE, vocab=3) for length in (80, 22)]
    alone = [begun(rig, job, len(job.prompt) - 1, 100) for job in jobs]
    for sequence, _ in alone:
        rig.backend.kernels.single.run([sequence])
    pairs = [begun(rig, replace(job, speculate=True), len(job.prompt) - 1, len(job.prompt) + 14) for job in jobs]
    while running := [sequence for sequence, _ in pairs if not sequence.done]:
        decoder = rig.backend.kernels.multi
        decoder.start(running)
        while decoder.running:
            decoder.collect()
    drafted = sum(verdict.drafted for sequence, _ in pairs for verdict in sequence.take().verdicts)
    assert drafted >= min(6, decoder.step_tokens)  # A small card may take only four.
    for (_, found), (_, expected) in zip(pairs, alone, strict=True):
        assert torch.equal(found, expected)


def test_the_other_way_to_fetch_tiles_changes_no_bit(rig):
    plan = rig.backend.plan
    changes = {"kv_overlap": not plan.tuning.kv_overlap}
    changes |= {"kv_streaming": True, "tiles_ahead": 1, "prefetch_slots": 2, "large_cache_mb": 0}
    decoders = rig.backend.kernels.single, Decoder(rig.backend.ranks, replace(plan, changes=plan.changes | changes))
    job = rig.job(random_tokens(rig.spec, 400), 1)  # Warps have several tiles, and the last ends the cache.
    runs = [begun(rig, job, 398, 400) for _ in decoders]
    for decoder, (sequence, _) in zip(decoders, runs, strict=True):
        decoder.run([sequence])
    assert torch.equal(runs[0][1], runs[1][1])


def test_nan_in_a_prompts_keys_is_an_error_and_not_a_large_number(rig):
    sequence, _ = begun(rig, rig.job(random_tokens(rig.spec, 4), 1), 3, 4)
    for view in stacked_positions(rig.spec, sequence.cache).values():
        view[:, 0, 0, 1, :1] = torch.tensor([torch.nan]).to(view)
    with pytest.raises(BackendError, match="NaN"):
        rig.backend.kernels.single.run([sequence])


def test_a_follow_up_reuses_a_ring_only_as_far_back_as_it_reaches(rig):
    if not ring_positions(rig.spec):
        pytest.skip("has no windowed layer")
    prompt = random_tokens(rig.spec, 100, seed=9)
    for shared, cached in ((96, 96), (60, 0)):
        rig.generate(prompt, 2, prefix_cache=True)
        other = [*prompt[:shared], (prompt[shared] + 1) % rig.spec.vocab]
        (found,) = rig.backend.decode(rig.job(other, 1, prefix_cache=True, logprobs=0))
        (expected,) = rig.backend.decode(rig.job(other, 1, logprobs=0))
        assert found.cached == cached
        assert found.logprobs[0].chosen == pytest.approx(expected.logprobs[0].chosen, abs=0.05)
