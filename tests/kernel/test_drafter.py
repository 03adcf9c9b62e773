"""A learned drafter inside the kernel: it computes what its reference does, and changes no token."""

from dataclasses import replace

import pytest

from monokernel.request import Sampling
from tests.support.drafters import make_drafter
from tests.support.specs import make_spec, routed_spec

from .drafter_chains import chain_errors, reference_chain
from .rig import Edited, Rig, random_tokens, sharpen_attention, together

DENSE = make_spec(64, 64, 1, 1, 32, 67, (0, 0))
NOISE = Sampling(temperature=1e6, seed=1)  # Target and drafter then choose by the same noise alone.
CASES = {
    "ours": (DENSE, {"vocab": 67, "norm_before_residual": True, "layer": {"windows": (20,)}}, None),
    "fp16 experts, int4, every other flag": (
        routed_spec(3, 1, 32, heads=1, vocab=67, dtype="float16"),
        {"vocab": 40, "tap_norm": "joint", "feed_normed": True, "head_norm": False, "layer": {"kv_heads": 1}},
        "int4",
    ),
    "padded, each tap normed": (
        make_spec(40, 32, 1, 1, 32, 67, (0,)),
        {"vocab": 30, "tap_norm": "each", "layer": {"head_dim": 32, "qkv_bias": True, "qk_norm": True}},
        None,
    ),
}


@pytest.fixture(scope="module")
def rigs(make_runtime):
    built = {}

    def build(case):
        if case not in built:
            spec, options, format = CASES[case]
            drafter, weights = make_drafter(spec, **options), Edited(spec, edit_layer=sharpen_attention)
            sharpen_attention(0, drafter.layer)
            tuning = {"draft_format": format, "split_tiles": 1, "short_splits": 2, "pass_threshold": -1.0}
            built[case] = Rig(weights, make_runtime(shared_bytes=130_000), 64, 3, drafter, **tuning), drafter
        return built[case]

    return build


@pytest.mark.parametrize("case", CASES)
def test_its_keys_and_values_are_the_references_through_prefill_catching_up_and_a_chain(rigs, case):
    rig, drafter = rigs(case)
    assert max(chain_errors(rig, drafter)) < (0.45 if rig.backend.plan.tuning.draft_format else 0.06)


def verdicts_of(rig, job):
    batches = list(rig.backend.decode(replace(job, speculate=True)))
    assert [token for batch in batches for token in batch.ids] == together(rig, [job])[0]
    return [verdict.drafted for batch in batches for verdict in batch.verdicts]


def test_it_drafts_with_the_targets_noise_up_to_the_end_of_the_context(rigs):
    rig, _ = rigs("ours")
    drafted = verdicts_of(rig, rig.job(random_tokens(rig.spec, 24), 40, NOISE))
    assert sum(drafted) >= 24  # Without it, noise is never guessed.


def test_a_batch_shares_it_and_no_text_changes(rigs):
    rig, _ = rigs("ours")
    jobs = [rig.job(random_tokens(rig.spec, length), 10, NOISE) for length in (1, 9, 3)]
    alone = [together(rig, [job])[0] for job in jobs]
    drafting = [replace(job, speculate=index != 1) for index, job in enumerate(jobs)]
    assert together(rig, drafting, joins=[0, 0, 1]) == alone


def test_it_backs_off_where_it_misses_and_still_sees_every_position(rigs, monkeypatch):
    rig, drafter = rigs("padded, each tap normed")
    known = set(drafter.target_ids.tolist())  # Only other tokens come, each once.
    job = rig.job([1], 0, Sampling(presence_penalty=1e9), logit_bias=dict.fromkeys(known, -100.0), speculate=True)
    backend, unseen = rig.backend, []
    monkeypatch.setattr(backend.kernels.multi, "budget_ns", 10**12)
    for count in (30, 34):
        backend.ngram_table.zero_()
        (tokens,) = together(rig, [replace(job, max_tokens=count)])
        cached = backend.cache.pool.idle[-1].attached.float()
        found = cached[:, :, : int(cached[0, 0].any(-1).sum())]
        expected = reference_chain(rig, drafter, [1, *tokens[: found.shape[2]]], found)
        assert (found - expected).norm() < 0.03 * expected.norm()
        unseen.append(count - found.shape[2])
    assert 4 <= max(unseen) <= 9  # It has come to run at every eighth position.


def test_it_comes_back_from_a_rest_once_it_is_right_again(rigs):
    rig, drafter = rigs("padded, each tap normed")
    unknown = sorted(set(range(rig.spec.vocab)) - set(drafter.target_ids.tolist()))
    # Eighteen tokens that it lacks come first, each once.
    bias = dict.fromkeys(unknown[:18], 1e8) | dict.fromkeys(unknown[18:], -1e8)
    rig.backend.ngram_table.zero_()
    drafted = verdicts_of(rig, rig.job([unknown[-1]], 62, replace(NOISE, presence_penalty=2e8), logit_bias=bias))
    assert not any(drafted[:24])
    assert any(drafted[24:])  # No token repeats, so nothing else could have guessed it.


def test_it_can_be_taken_into_use_later(make_runtime):
    spec, options, _ = CASES["ours"]
    tuning = {"draft_format": None, "split_tiles": 1, "short_splits": 2, "pass_threshold": -1.0}
    rig = Rig(spec, make_runtime(shared_bytes=130_000), 64, 3, **tuning)
    job = rig.job(random_tokens(spec, 24), 24, NOISE, prefix_cache=True)
    before = sum(verdicts_of(rig, replace(job, prefix_cache=False)))
    rig.backend.use_drafter(drafter := make_drafter(spec, **options))
    rig.backend.finish_loading()
    assert rig.backend.drafter == drafter.name
    assert next(rig.backend.decode(job)).cached == 0  # The drafter has not seen those positions.
    assert before < 4 < 12 < sum(verdicts_of(rig, replace(job, prefix_cache=False)))


def test_one_that_the_kernel_cannot_run_is_left_out_with_a_note(make_runtime):
    backend = Rig(DENSE, make_runtime(), 64, 3, make_drafter(DENSE, vocab=67, layer={"head_dim": 16})).backend
    assert backend.drafter is None
    assert "can't run the drafter: the kernel runs heads of" in backend.notes[0]
