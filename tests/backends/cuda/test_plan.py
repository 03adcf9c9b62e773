from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from monokernel.backends.cuda.plan import Plan
from monokernel.backends.cuda.probe import Gpu
from monokernel.backends.cuda.source import decode_program
from monokernel.errors import BackendError
from monokernel.model.presets import SHAPES
from tests.support.specs import make_spec, routed_spec

CONSUMER = Gpu("a consumer card", (12, 0), 20, 99 * 1024, 8 << 30)


@settings(derandomize=True)
@given(st.sampled_from(sorted(SHAPES)), st.integers(16, 200), st.sampled_from([99, 163, 227]))
def test_every_shape_fits_any_card(shape, sms, shared_kb):
    assume(sms >= 28 or SHAPES[shape].parameters < 8e9)  # Fewer can't share a large vocabulary, and come with 8 GB.
    gpu = replace(CONSUMER, sms=sms, shared_bytes=shared_kb * 1024)
    program = decode_program(Plan(SHAPES[shape], gpu))
    assert min(sms // 2, 72) <= program.blocks <= sms
    assert program.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("sms", [108, 132])
@pytest.mark.parametrize("shape", ["qwen3-coder-30b-a3b", "gpt-oss-120b"])
def test_packing_adds_next_to_nothing_to_the_experts(shape, sms):
    spec = SHAPES[shape]
    held = Plan(spec, replace(CONSUMER, sms=sms)).stream_bytes + 2 * spec.vocab * spec.hidden
    assert 1 <= held / spec.weight_bytes < 1.01


def test_a_tiny_model_leaves_no_block_without_a_row():
    assert Plan(make_spec(vocab=5), replace(CONSUMER, sms=132)).blocks <= 5


@pytest.mark.parametrize(
    ("spec", "gpu", "cause"),
    [
        (make_spec(head_dim=80), CONSUMER, "this model's have 80"),
        (make_spec(head_dim=288), CONSUMER, "this model's have 288"),
        (make_spec(heads=3, layer_format="int4"), CONSUMER, "multiple of 64"),
        (
            routed_spec(4, 2, 32, windows=(0,) * 4, dense_layers={0: 32, 1: 64, 2: 96}),
            CONSUMER,
            "differ by layer, not 4",
        ),
        (routed_spec(1024, 2, 32), CONSUMER, "chooses 2 of 1024"),
        (SHAPES["qwen2.5-coder-7b"], replace(CONSUMER, shared_bytes=48 * 1024), "shared memory.*has 49,152"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(spec, gpu, cause):
    with pytest.raises(BackendError, match=cause):
        Plan(spec, gpu)
