"""A CUDA 12 driver gets NVRTC 12.6. Between them, these builds have every stage, format and producer."""

from dataclasses import replace

import pytest

from monokernel.backends.cuda.plan import Plan, multi_token
from monokernel.backends.cuda.probe import Gpu
from monokernel.backends.cuda.source import decode_program, delta_prefill_program, moe_prefill_program, repack_program
from monokernel.learn.student import drafter_shape
from monokernel.model.precision import quantised_spec
from monokernel.model.presets import SHAPES

from .nvrtc import OLDEST, compile_program

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 80 << 30)
RTX_4090 = Gpu("RTX 4090", (8, 9), 128, 99 * 1024, 24 << 30)
SMALL = Plan(SHAPES["smollm2-135m"], H100)
DRAFTED = multi_token(SMALL, drafter_shape(SMALL.spec, 512))
ROUTED = Plan(quantised_spec(SHAPES["gpt-oss-20b"], "int4"), RTX_4090)
HYBRID, LATENT, GEMMA = (Plan(SHAPES[name], RTX_4090) for name in ("qwen3.5-9b", "glm-4.7-flash", "gemma-4-31b"))


@pytest.mark.parametrize(
    ("plan", "build"),
    [
        pytest.param(DRAFTED, decode_program, id="multi-token, with a drafter and TMA"),
        pytest.param(ROUTED, decode_program, id="single-token, in int4, fp8 and mxfp4, on Ada"),
        pytest.param(HYBRID, decode_program, id="a delta net, and gated attention"),
        pytest.param(LATENT, decode_program, id="latent attention, and a shared expert"),
        pytest.param(GEMMA, decode_program, id="wide heads, and output norms"),
        pytest.param(HYBRID, delta_prefill_program, id="prefill of a delta net"),
        pytest.param(ROUTED, repack_program, id="repack"),
        pytest.param(ROUTED, moe_prefill_program, id="prefill of experts"),
    ],
)
def test_compiles_without_a_warning(plan, build):
    log = compile_program(build(plan), plan.gpu.capability, OLDEST)
    assert "Compiling entry function" in log
    assert "warning" not in log


def test_an_option_that_cupy_adds_is_refused_a_second_time():
    """NVRTC 13 lets that pass, and so does any test that goes around CuPy."""
    program = repack_program(SMALL)
    with pytest.raises(AssertionError, match="defined more than once"):
        compile_program(replace(program, options=(*program.options, "-default-device")), H100.capability, OLDEST)
