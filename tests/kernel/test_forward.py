"""The kernel's teacher-forced logits against PyTorch in FP32, on sizes that divide by nothing."""

import pytest
import torch

from tests.support.specs import make_spec

from .rig import EVERY_PART, TOLERANCE, Edited, Rig, forced_logits, random_tokens, sharpen_attention

CASES = {
    "plain": (make_spec(tied=True), {}, {}),
    "padded, every part": (make_spec(72, 173, 6, 2, 32, 331, **EVERY_PART), {"sms": 5}, {}),
    "streamed through a small ring": (
        make_spec(608, 1130, 3, 1, 64, 517),
        {"sms": 2, "shared_bytes": 62_000},
        {"resident_registers": 0, "prefetch_slots": 4, "count_arrivals": True},
    ),
    "fp16, head of 96, no grouping": (make_spec(96, 64, 5, 5, 96, dtype="float16", qk_norm=True), {}, {}),
    "head of 128, group of 12": (make_spec(64, 64, 12, 1, 128, qkv_bias=True), {"sms": 4}, {}),
    "asynchronous copies": (
        make_spec(160, 300),
        {"capability": (8, 6), "shared_bytes": 62_000},
        {"portable_prefetch_slots": 3},
    ),
    "a long vector in windows": (
        make_spec(64, 4500, windows=(0,)),
        {"sms": 2, "shared_bytes": 66_000},
        {"single_window_columns": 2048, "spare_kb": 1000},
    ),
    "a few rows a block, a large epsilon": (make_spec(32, 32, vocab=67, rms_eps=0.3), {"sms": 7}, {"row_multiple": 0}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_pytorch(make_runtime, case):
    spec, limits, tuning = CASES[case]
    rig = Rig(spec, make_runtime(**limits), **tuning)
    assert rig.worst_error(random_tokens(spec, 4)) < TOLERANCE[spec.dtype]
    assert rig.worst_error(random_tokens(spec, 35, seed=1), prefilled=31) < TOLERANCE[spec.dtype]


@pytest.fixture(scope="module")
def split_rig(make_runtime):
    # Every layer spreads differently, so the mailboxes for each number of splits are used in changing orders.
    weights = Edited(make_spec(windows=(0, 20, 70), dtype="float16"), edit_layer=sharpen_attention)
    return Rig(weights, make_runtime(sms=6), context=1000, short_splits=3, split_tiles=1, long_from=64)


@pytest.mark.parametrize("position", [15, 19, 31, 47, 63, 69, 900])
def test_attention_across_every_change_of_splits_and_the_windows_edges(split_rig, position):
    assert split_rig.worst_error(random_tokens(split_rig.spec, position + 3), position) < 2 * TOLERANCE["float16"]


def test_logits_do_not_depend_on_where_launches_begin(split_rig):
    tokens, decoder = random_tokens(split_rig.spec, 67), split_rig.backend.kernels.single
    whole = forced_logits(split_rig.backend, tokens, 62)
    budget, decoder.budget_ns = decoder.budget_ns, 0
    try:
        assert torch.equal(forced_logits(split_rig.backend, tokens, 62), whole)
    finally:
        decoder.budget_ns = budget


def test_a_short_prompts_one_graph_matches_the_layers_own_and_forgets_an_earlier_nan(make_runtime):
    spec = make_spec(windows=(0, 9, 0))
    whole, layered = (Rig(spec, make_runtime(), whole_graph_tokens=most).backend for most in (64, 0))
    assert (sorted(whole.prefill._wholes), layered.prefill._wholes) == ([32, 64], {})
    whole.prefill._ranks[0].residual.fill_(torch.nan)
    tokens = random_tokens(spec, 41)
    # The products are the same; attention may add in another order.
    torch.testing.assert_close(forced_logits(whole, tokens, 40), forced_logits(layered, tokens, 40), rtol=0, atol=0.03)


def test_fp16_survives_scores_and_a_residual_beyond_its_range(make_runtime):
    def enlarge(index, layer):
        layer.qkv_bias[: 3 * 32] = 300  # Queries and keys: their products pass 65,504.
        layer.down_bias[5] = 60_000

    spec = make_spec(dtype="float16", qkv_bias=True, mlp_bias=True)
    rig = Rig(Edited(spec, edit_layer=enlarge), make_runtime())
    assert rig.worst_error(random_tokens(spec, 4)) < TOLERANCE["float16"]
