"""Tensor parallelism, with the ranks on one card. The emulator lands their stores late and in any order."""

from dataclasses import replace

import pytest
import torch

from monokernel.backends.sampling import Sampler
from monokernel.errors import DeviceLostError
from monokernel.model.drafter import mtp_spec
from monokernel.quantise.at_load import quantise
from monokernel.request import Sampling
from monokernel.weights.drafter import random_drafter
from tests.backends.test_constraint import END, SLOTS, VOCAB, Slots
from tests.support.families import spec_of
from tests.support.specs import make_spec

from .drafter_chains import chain_errors
from .emulator import EmulatorRuntime
from .rig import (
    EVERY_PART,
    TOLERANCE,
    Edited,
    Rig,
    forced_logits,
    masked_choices,
    random_tokens,
    sharpen_attention,
    together,
)
from .test_families import DELTA, FEW_TOKENS, FP16, errors
from .test_mtp import GLM, check_it_drafts_and_no_text_changes

# Its KV heads are copied, and its heads and vocabulary padded. A block finishes its rows in several batches.
DENSE = Edited(make_spec(128, 192, 6, 2, 32, VOCAB + 1, (0, 7), sinks=True, **EVERY_PART), edit_layer=sharpen_attention)
WARM = Sampling(2.0, top_k=40, top_p=0.8, frequency_penalty=0.5, seed=3)
FAMILIES = {
    "gemma4-moe": (FP16, None),
    "qwen3_5_moe": (
        DELTA | {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 32},
        "fp8",
    ),
}


@pytest.fixture(scope="module")
def rig(make_runtime):
    assert DENSE.spec.vocab % 4
    return Rig(DENSE, make_runtime(sms=8), 64, 2, check=True, ranks=4)


def check_logits(rig, step_tokens=8):
    for count, prefilled in ((4, 0), (23, 14)):
        tokens = random_tokens(rig.spec, count)
        got = forced_logits(rig.backend, tokens, prefilled)
        found = errors(got, rig.reference_logits(tokens, prefilled))
        assert (found.median() if rig.spec.experts else found.max()) < 2 * TOLERANCE[rig.spec.dtype], found
        assert torch.equal(forced_logits(rig.backend, tokens, prefilled, step_tokens), got)


def test_logits_are_the_whole_models_and_have_the_same_bits_in_any_step(rig):
    check_logits(rig)


@pytest.mark.parametrize("case", FAMILIES)
def test_so_are_those_of_experts_output_norms_and_delta_nets(make_runtime, case):
    changes, format = FAMILIES[case]
    weights = quantise(Edited(spec_of(case, **changes), edit_layer=sharpen_attention), format)
    check_logits(Rig(weights, make_runtime(sms=4), 64, ranks=2), step_tokens=1)


def test_an_mtp_layer_drafts_on_the_first_rank_for_split_latent_attention(make_runtime):
    spec = spec_of("glm4_moe_lite", **GLM)
    drafter, weights = random_drafter(mtp_spec(spec), spec.vocab), Edited(spec, edit_layer=sharpen_attention)
    tuning = {"draft_format": None, "pass_threshold": -1.0}
    rig = Rig(weights, make_runtime(sms=4, shared_bytes=130_000), 64, 2, drafter, ranks=2, **tuning)
    check_logits(rig)
    assert min(chain_errors(rig, drafter)) < 0.05
    check_it_drafts_and_no_text_changes(rig, (9, 12), (3, 6))


def test_sampling_sees_the_whole_vocabulary(rig):
    job = rig.job([5, 9, 200], 10, WARM, logit_bias={3: 2.0, VOCAB: 2.0}, logprobs=0)
    batches = list(rig.backend.decode(job))
    answer, sampler = [token for batch in batches for token in batch.ids], Sampler(job, rig.runtime.device)
    rows = forced_logits(rig.backend, [*job.prompt, *answer[:-1]])[2:]
    assert answer == [sampler.choose(row.clone()) for row in rows]
    assert len({token * 4 // rig.spec.vocab for token in answer}) > 2  # From that many ranks.
    expected = rows.log_softmax(1)[range(10), answer].tolist()
    assert [each.chosen for batch in batches for each in batch.logprobs] == pytest.approx(expected, abs=1e-4)


def test_drafts_neighbours_a_grammar_and_a_cancel_change_no_text(rig):
    prompt = [20 + token % 4 for token in random_tokens(rig.spec, 24)]
    free = rig.job(prompt, 16, Sampling(2.0, seed=1), logit_bias=FEW_TOKENS)
    whole_softmax = replace(WARM, top_k=0, top_p=1.0)  # Only then does a mask after the draw equal one before it.
    bound = rig.job([5, 6, 7], 20, whole_softmax, vocab=VOCAB, eos=frozenset([END]), grammar=Slots(SLOTS))
    (text,), (answer,) = together(rig, [free]), together(rig, [bound])
    rows = forced_logits(rig.backend, [*bound.prompt, *answer[:-1]])[2:, :VOCAB].cpu()
    assert answer == masked_choices(bound, rows, SLOTS)
    batches = list(rig.backend.decode(replace(free, speculate=True)))
    assert [token for batch in batches for token in batch.ids] == text
    assert any(verdict.drafted for batch in batches for verdict in batch.verdicts)
    cut, whole = together(rig, [replace(free, speculate=True), replace(bound, grammar=Slots(SLOTS))], leaves={0: 1})
    assert (cut, whole) == (text[: len(cut)], answer)


def test_a_follow_up_reuses_every_ranks_cache(rig):
    prompt = random_tokens(rig.spec, 20)
    rig.generate(prompt, 2, prefix_cache=True)
    job = rig.job([*prompt[:18], 1, 2], 5, WARM, prefix_cache=True, logprobs=0)
    reused, fresh = (list(rig.backend.decode(each))[-1] for each in (job, replace(job, prefix_cache=False)))
    assert (reused.cached, fresh.cached) == (18, 0)
    assert reused.logprobs[-1].chosen == pytest.approx(fresh.logprobs[-1].chosen, abs=0.1)


def test_pinned_host_memory_gives_the_same_bits_and_says_so(rig, make_runtime):
    other, tokens = Rig(DENSE, make_runtime(sms=8), 64, ranks=4, host_link=True), random_tokens(DENSE.spec, 12)
    assert "pinned host memory" in other.backend.notes[0]
    assert torch.equal(forced_logits(other.backend, tokens, 8), forced_logits(rig.backend, tokens, 8))


def test_cards_that_run_apart_give_the_bits_of_ranks_on_one():
    one = Rig(DENSE, EmulatorRuntime(sms=8), 64, ranks=4)
    two = Rig(DENSE, [EmulatorRuntime(sms=4), EmulatorRuntime(sms=5)], 64, ranks=4, max_polls=1 << 24)
    tokens = random_tokens(DENSE.spec, 12)
    assert torch.equal(forced_logits(two.backend, tokens, 8), forced_logits(one.backend, tokens, 8))
    assert two.generate(tokens, 4, WARM) == one.generate(tokens, 4, WARM)


def test_a_rank_that_never_answers_is_an_error_and_no_hang():
    rig = Rig(DENSE, EmulatorRuntime(sms=8), 64, ranks=4)
    rig.runtime.absent_block = 5
    with pytest.raises(DeviceLostError, match=r"timed out: rank [013], block \d waited too long for another rank"):
        rig.generate([1, 2], 3)
