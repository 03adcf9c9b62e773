"""The families beyond the plain decoder, in the kernel: their logits, and that no draft or neighbour changes a text."""

from dataclasses import replace

import pytest
import torch

from monokernel.quantise.at_load import quantise
from monokernel.reference.cache import recurrent_state
from monokernel.request import Sampling
from tests.backends.test_constraint import END, SLOTS, VOCAB, Slots
from tests.support.drafters import make_drafter
from tests.support.families import spec_of

from .crowd import check_crowded_answers
from .rig import TOLERANCE, Edited, Rig, forced_logits, masked_choices, random_tokens, sharpen_attention, together

FP16 = {"dtype": "float16"}
TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
DELTA = TWO_HEADS | {"linear_key_head_dim": 64, "vocab_size": VOCAB}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "head_dim": 32}
LATENT |= {"v_head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
SPLITS = {"short_splits": 2, "split_tiles": 1, "long_from": 32}
ARRIVALS = {"count_arrivals": True}
# Changes to the family's config; the format; the emulator's limits; and the tuning.
CASES = {
    "ministral3": (FP16 | {"head_dim": 32}, None, {}, {}),
    "gemma3": (TWO_HEADS, None, {}, {}),
    "gemma4": (FP16 | {"head_dim": 160, "global_head_dim": 512, "num_attention_heads": 2}, None, {}, SPLITS),
    "gemma4-moe": (FP16, None, {}, ARRIVALS),
    "qwen3_5": (FP16 | DELTA | {"head_dim": 256}, None, {}, SPLITS),
    "qwen3_5_moe": (DELTA | {"linear_num_value_heads": 2}, "fp8", {}, ARRIVALS),
    "glm4_moe_lite": (LATENT, "int4", {"sms": 5}, SPLITS | ARRIVALS),
    "deepseek_v3": (FP16 | LATENT | {"q_lora_rank": None}, None, {}, {}),
}
WITH_DRAFTERS = ("gemma3", "qwen3_5_moe")
FEW_TOKENS = dict.fromkeys(range(20, 24), 50.0)  # A text of these has many matches, right and wrong.


@pytest.fixture(scope="module")
def rigs(make_runtime):
    built = {}

    def build(case):
        if case not in built:
            changes, format, limits, tuning = CASES[case]
            spec = spec_of(case, **changes)
            weights = quantise(Edited(spec, edit_layer=sharpen_attention), format)
            layer = {"heads": 2, "kv_heads": 2, "head_dim": 32}
            drafter = make_drafter(spec, vocab=spec.vocab, layer=layer) if case in WITH_DRAFTERS else None
            runtime = make_runtime(**{"shared_bytes": 130_000} | limits)
            built[case] = Rig(weights, runtime, 400, 3, drafter, check=True, **tuning)
        return built[case]

    return build


def errors(got, want):
    return (got - want).norm(dim=-1) / want.norm(dim=-1)


@pytest.mark.parametrize("case", CASES)
def test_logits_are_the_references_and_have_the_same_bits_in_any_step(rigs, case):
    rig = rigs(case)
    for count, prefilled in ((5, 0), (23, 14), (300, 295)):
        tokens = random_tokens(rig.spec, count)
        got = forced_logits(rig.backend, tokens, prefilled)
        found = errors(got, rig.reference_logits(tokens, prefilled))
        # Rounding may swap two experts at a position.
        assert (found.median() if rig.spec.experts else found.max()) < 4 * TOLERANCE[rig.spec.dtype], found
        assert torch.equal(forced_logits(rig.backend, tokens, prefilled, 8 if prefilled else 3), got)


def state_after(rig, job):
    """Its tokens, how many of them were drafted, and the recurrent state that it leaves."""
    batches = list(rig.backend.decode(job))
    state = recurrent_state(rig.spec, rig.backend.cache.pool.idle[-1].caches[0]).clone()
    drafted = sum(verdict.drafted for batch in batches for verdict in batch.verdicts)
    return [token for batch in batches for token in batch.ids], drafted, state


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "glm4_moe_lite"])
def test_rejected_drafts_and_neighbours_leave_no_trace(rigs, case):
    rig = rigs(case)
    prompt = [20 + token % 4 for token in random_tokens(rig.spec, 24)]
    jobs = [
        rig.job(prompt[:length], count, Sampling(2.0, seed=length), logit_bias=FEW_TOKENS, logprobs=0)
        for length, count in ((24, 24), (3, 8))
    ]
    tokens, _, state = state_after(rig, jobs[0])
    wrong = [token + (index % 5 == 3) for index, token in enumerate(tokens)]
    drafting = [replace(jobs[0], speculate=True, prediction=wrong), replace(jobs[1], speculate=True)]
    again, drafted, left = state_after(rig, drafting[0])
    assert again == tokens
    assert 5 < drafted < 20
    assert torch.equal(left, state)
    scores = [[each for batch in rig.backend.decode(job) for each in batch.logprobs] for job in (jobs[0], drafting[0])]
    assert scores[0] == scores[1]
    assert together(rig, drafting[::-1]) == [*together(rig, jobs[1:]), tokens]


def test_a_follow_up_prefills_only_what_is_new_also_where_the_last_turn_was_rewritten(rigs):
    rig = rigs("qwen3_5")
    first, more = random_tokens(rig.spec, 40, seed=5), random_tokens(rig.spec, 12, seed=6)
    answer = rig.generate(first, 4, prefix_cache=True)
    for prompt, cached in ((first + answer + more, 43), (first[:-3] + more, 32)):
        (batch,) = rig.backend.decode(rig.job(prompt, 1, prefix_cache=True, logprobs=0))
        expected = rig.reference_logits(prompt, len(prompt) - 1)[0].log_softmax(0)[batch.ids[0]]
        assert batch.cached == cached
        assert batch.logprobs[0].chosen == pytest.approx(float(expected), abs=0.02)


def test_a_state_that_went_past_the_answer_is_not_reused(rigs):
    rig = rigs("qwen3_5")
    prompt = random_tokens(rig.spec, 20, seed=7)
    answer = rig.generate(prompt, 6, Sampling(5.0))
    unseen_end = frozenset([*range(-8, 0), answer[2]])  # The kernel is told of only eight end tokens.
    assert rig.generate(prompt, 6, Sampling(5.0), eos=unseen_end, prefix_cache=True) == answer[:3]
    assert next(rig.backend.decode(rig.job(prompt + answer, 1, prefix_cache=True))).cached == 12


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_token_that_a_grammar_refuses_leaves_no_trace(rigs, logprobs):
    rig = rigs("qwen3_5")
    job = rig.job([5, 6, 7], 20, Sampling(1.0, seed=3), eos=frozenset([END]), grammar=Slots(SLOTS), logprobs=logprobs)
    batches = list(rig.backend.decode(replace(job, speculate=True)))
    answer = [token for batch in batches for token in batch.ids]
    rows = forced_logits(rig.backend, [5, 6, 7, *answer[:-1]])[2:].cpu()
    assert answer == masked_choices(job, rows, SLOTS)
    if logprobs is not None:
        scores = [each.chosen for batch in batches for each in batch.logprobs]
        assert scores == pytest.approx(rows.log_softmax(-1)[range(len(answer)), answer].tolist(), abs=1e-5)


def test_a_text_that_outgrows_longropes_short_table_is_prefilled_again(make_runtime):
    factors = {"short_factor": [1.0] * 16, "long_factor": [1.0 + index for index in range(16)]}
    changes = {"original_max_position_embeddings": 16, "rope_parameters": {"rope_type": "longrope", **factors}}
    spec = spec_of("phi3-longrope", **FP16 | TWO_HEADS | changes | {"hidden_size": 64})
    rig = Rig(spec, make_runtime(), 64)
    for length in (12, 20):
        prompt = random_tokens(spec, length)
        batches = list(rig.backend.decode(rig.job(prompt, 9, prefix_cache=True, logprobs=0)))
        text = prompt + [token for batch in batches for token in batch.ids]
        ends = range(length, len(text))
        expected = [float(rig.reference_logits(text[:end], end - 1)[0].log_softmax(0)[text[end]]) for end in ends]
        assert [each.chosen for batch in batches for each in batch.logprobs] == pytest.approx(expected, abs=0.02)
        assert len(expected) == 9
    assert next(rig.backend.decode(rig.job(text, 1, prefix_cache=True))).cached == len(text) - 1


@pytest.mark.parametrize("case", ["gemma3", "qwen3_5"])
def test_a_drafter_s_cache_and_a_recurrent_state_move_with_their_conversation(rigs, monkeypatch, case):
    seen = check_crowded_answers(rigs(case), monkeypatch, 1, 3, logit_bias=FEW_TOKENS)
    assert seen["parked"]
    assert seen["resumed"]
