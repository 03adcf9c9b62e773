from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monokernel.cuda.plan import Plan
from monokernel.cuda.probe import Gpu
from monokernel.cuda.source import decode_program
from monokernel.errors import BackendError
from monokernel.shapes import SHAPES

from .rig import make_spec

CONSUMER = Gpu("a consumer card", (12, 0), 20, 99 * 1024, 8 << 30)


@settings(derandomize=True)
@given(st.sampled_from(sorted(SHAPES)), st.integers(16, 200), st.sampled_from([99, 163, 227]))
def test_every_shape_fits_any_card(shape, sms, shared_kb):
    gpu = replace(CONSUMER, sms=sms, shared_bytes=shared_kb * 1024)
    program = decode_program(Plan(SHAPES[shape], gpu))
    assert min(sms // 2, 72) <= program.blocks <= sms
    assert program.shared_bytes <= gpu.shared_bytes


def test_a_tiny_model_leaves_no_block_without_a_row():
    assert Plan(make_spec(vocab=5), replace(CONSUMER, sms=132)).blocks <= 5


@pytest.mark.parametrize(
    ("spec", "gpu", "cause"),
    [
        (make_spec(head_dim=80), CONSUMER, "this model's have 80"),
        (make_spec(head_dim=256), CONSUMER, "this model's have 256"),
        (make_spec(heads=3, layer_format="int4"), CONSUMER, "multiple of 64"),
        (SHAPES["qwen2.5-coder-7b"], replace(CONSUMER, shared_bytes=48 * 1024), "shared memory.*has 49,152"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(spec, gpu, cause):
    with pytest.raises(BackendError, match=cause):
        Plan(spec, gpu)
