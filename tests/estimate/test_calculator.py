import re

import pytest

from monokernel import RequestError
from monokernel.estimate.calculator import Calculator
from monokernel.estimate.measurements import Row, Speculation
from monokernel.estimate.report import as_text
from monokernel.estimate.subjects import NAMED, of_spec
from monokernel.gpus import CARDS, find_card
from monokernel.model import memory
from monokernel.model.placement import Placement
from monokernel.model.presets import SHAPES
from tests.support.specs import make_spec

KVS = (None, "fp8")
ROWS = [
    Row("smollm2-135m", None, "H200", 384, 4000, "a test"),
    Row("qwen2.5-coder-1.5b", None, "H200", 384, 1200, "a test"),
    Row("qwen2.5-coder-1.5b", "fp8", "H200", 384, 1600, "a test"),
]


def estimate(shape, gpu="h200", rows=ROWS, **options):
    return Calculator(rows).estimate(NAMED[shape], find_card(gpu), **options)


@pytest.mark.parametrize(
    ("shape", "total", "active"),
    [
        ("qwen2.5-coder-7b", 7_615_616_512, 7_070_619_136),
        ("qwen3-coder-30b-a3b", 30_532_122_624, 3_041_867_776),
        ("gpt-oss-20b", 20_914_757_184, 3_608_307_264),
        ("gpt-oss-120b", 116_829_156_672, 5_132_849_472),
        ("deepseek-v4-flash", 284e9, 13e9),
        ("deepseek-v4-pro", 1.6e12, 49e9),
    ],
)
def test_parameters_are_the_published_ones_but_for_norms_and_biases(shape, total, active):
    found = estimate(shape)
    assert (found.parameters, found.active_parameters) == pytest.approx((total, active), rel=1e-3)


def test_bytes_count_formats_and_windows():
    found = estimate("gpt-oss-20b", "h100", context=10_000)
    experts = 24 * 4 * 3 * 2880 * 2880
    assert found.weight_bytes_per_token == 2 * (found.active_parameters - experts) + experts * 17 // 32
    assert found.kv_bytes_per_token == 12 * (10_000 + 128) * 2 * 8 * 64 * 2
    assert found.bandwidth_limit == 3.35e12 / (found.weight_bytes_per_token + found.kv_bytes_per_token)
    assert found.needed_bytes == memory.kernel_bytes(SHAPES["gpt-oss-20b"], 10_000)


@pytest.mark.parametrize("shape", NAMED)
def test_speed_stays_under_the_limit_and_follows_bandwidth_and_context(shape):
    fast, slow, long = estimate(shape, "b200"), estimate(shape, "3090"), estimate(shape, "3090", context=4096)
    assert fast.tokens_per_second > slow.tokens_per_second >= long.tokens_per_second
    assert all(each.tokens_per_second < each.bandwidth_limit for each in (fast, slow, long))


def test_what_does_not_fit_is_told_what_would():
    assert estimate("gpt-oss-120b", "h100").fits
    assert estimate("qwen3-coder-30b-a3b", "4090").would_fit_with.startswith("--weights int4")
    assert estimate("deepseek-v4-pro").would_fit_with == "--gpus 7"
    assert [estimate("deepseek-v4-pro", gpus=count).fits for count in (6, 7)] == [False, True]


def test_the_counts_of_cards_suggested_are_those_that_run():
    assert estimate("llama-3.3-70b", "a40").would_fit_with.endswith(" or --gpus 4")
    assert estimate("llama-3.3-70b", "4090").would_fit_with == "--gpus 8"
    assert [estimate("llama-3.3-70b", "4090", gpus=count).fits for count in (4, 8)] == [False, True]
    assert "over 1, 2, 4, 8 GPUs" in estimate("llama-3.3-70b", gpus=3).not_run["gpus"]


def test_several_gpus_follow_the_real_split():
    one, four, eight = (estimate("qwen2.5-coder-7b", gpus=count, context=30_000) for count in (1, 4, 8))
    assert (four.bytes_per_token, eight.kv_bytes_per_token) == (one.bytes_per_token, 2 * one.kv_bytes_per_token)
    assert eight.needed_bytes == 8 * Placement(8).card_bytes(SHAPES["qwen2.5-coder-7b"], 30_000)
    assert eight.tokens_per_second < eight.bandwidth_limit
    assert "56 exchanges a token" in eight.not_run["gpus"]
    assert "1 exchange a token" in estimate("laneformer-2b", gpus=8).not_run["gpus"]


def test_an_fp8_cache_is_half_the_bytes_and_is_suggested():
    plain, halved = (estimate("qwen3-coder-30b-a3b", "4090", weights="int4", context=90_000, kv=kv) for kv in KVS)
    assert (plain.fits, halved.fits, plain.kv_bytes_per_token) == (False, True, 2 * halved.kv_bytes_per_token)
    assert plain.would_fit_with.startswith("--kv fp8")
    assert [estimate("qwen2.5-coder-1.5b", kv=kv).projection for kv in KVS] == [False, True]


def test_the_kernels_own_plan_says_whether_a_card_will_do():
    subject = of_spec("wide", make_spec(32_768, 1024, 8, 8, 128, 1000))
    small, large = (Calculator(ROWS).estimate(subject, find_card(name)) for name in ("4090", "h100"))
    assert (large.fits, large.not_run) == (True, {})
    assert (small.fits, small.would_fit_with, small.needed_bytes < small.memory_bytes) == (False, None, True)
    assert re.search("can't run this model on the RTX 4090: .* shared memory", small.not_run["gpu"])
    assert "the kernel's plan fails" in as_text(small)


@pytest.mark.parametrize("gpu", ["3090", "4090", "5090", "L40S"])
def test_on_cards_with_99_kb_only_memory_stops_a_wide_mlp(gpu):
    qwen3_32b = of_spec("qwen3-32b", make_spec(5120, 25_600, 64, 8, 128, 151_936, (0,) * 64, qk_norm=True))
    for subject in (NAMED["mistral-small-24b"], NAMED["qwen2.5-coder-32b"], qwen3_32b, NAMED["llama-3.3-70b"]):
        found = Calculator(ROWS).estimate(subject, find_card(gpu), weights="int4")
        assert found.not_run["gpu"].startswith("The kernel compiles")
        assert found.fits == (subject.name != "llama-3.3-70b" or gpu == "L40S")


@pytest.mark.parametrize("card", [card for card in CARDS if card.kernel != "unsupported"], ids=lambda card: card.name)
def test_every_card_that_the_kernel_is_for_runs_the_default_model(card):
    assert Calculator(ROWS).estimate(NAMED["qwen2.5-coder-1.5b"], card).fits


def test_only_the_very_case_that_was_measured_is_no_projection():
    measured = estimate("qwen2.5-coder-1.5b", weights="fp8")
    assert (measured.projection, measured.measured_tokens_per_second) == (False, 1600)
    for change in ({"weights": "int4"}, {"gpu": "h100"}, {"gpus": 2}, {"context": 385}):
        other = estimate("qwen2.5-coder-1.5b", **change)
        assert (other.projection, other.measured_tokens_per_second) == (True, None)


@pytest.mark.parametrize(
    ("shape", "gpu", "gpus", "marked"),
    [
        ("gpt-oss-20b", "h100", 1, set()),
        ("gpt-oss-20b", "4090", 1, {"gpu"}),
        ("gpt-oss-20b", "h200", 2, {"gpus"}),
        ("deepseek-v4-flash", "mi300x", 8, {"model", "gpu", "gpus"}),
    ],
)
def test_what_we_do_not_run_is_marked(shape, gpu, gpus, marked):
    assert estimate(shape, gpu, gpus=gpus).not_run.keys() == marked


def test_the_caveats_follow_the_measurements():
    before = estimate("gpt-oss-120b", "b200")
    after = estimate("gpt-oss-120b", "b200", [*ROWS, Row("gpt-oss-20b", None, "B200", 384, 700, "a test")])
    assert [caveat in " ".join(before.notes) for caveat in ("none on the B200", "No model with experts")] == [True] * 2
    assert (after.notes, after.not_run) == (["The costs are fitted to 1 measurement on the B200."], {})
    assert after.fixed_microseconds_per_layer > before.fixed_microseconds_per_layer


@pytest.mark.parametrize("options", [{"gpus": 0}, {"gpus": 10**9}, {"context": 8193}, {"weights": "int2"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(RequestError, match=f"^{next(iter(options))} is"):
        estimate("smollm2-135m", **options)


def test_tokens_a_step_raise_the_estimate_by_less_than_their_number(monkeypatch):
    measured = [Speculation("smollm2-135m", None, "H200", 5, 1.4), Speculation("gpt-oss-20b", None, "H200", 5, 2.5)]
    monkeypatch.setattr("monokernel.estimate.calculator.read_speculations", lambda: measured)
    plain, some, many = (estimate("qwen2.5-coder-1.5b", tokens_per_step=count) for count in (1, 3, 7))
    assert some.tokens_per_second == pytest.approx(plain.tokens_per_second * 3 / 1.2)
    assert many.tokens_per_second == pytest.approx(plain.tokens_per_second * 7 / 1.4)
    assert many.tokens_per_second < many.bandwidth_limit
    assert (plain.measured_tokens_per_second, many.measured_tokens_per_second) == (1200, None)
    assert re.search(r"(?s)with speculation at 7 tokens a step.*1\.40 for smollm2-135m", as_text(many))
    assert estimate("qwen3-coder-30b-a3b", tokens_per_step=5).step_cost == 2.5
    for wrong in (0.5, 9, float("nan")):
        with pytest.raises(RequestError, match="use 1 to 8"):
            estimate("smollm2-135m", tokens_per_step=wrong)
