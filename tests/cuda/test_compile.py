"""NVRTC builds every specialisation with all its state in registers: a spill on the per-layer path is slow."""

import re
from dataclasses import replace

import pytest

from monokernel.cuda.plan import Plan
from monokernel.cuda.probe import Gpu
from monokernel.cuda.source import decode_program, repack_program
from monokernel.shapes import SHAPES

from .nvrtc import compile_program
from .rig import make_spec

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 80 << 30)
OTHER_CARDS = [
    Gpu("A100", (8, 0), 108, 163 * 1024, 40 << 30),
    Gpu("RTX 3060", (8, 6), 28, 99 * 1024, 12 << 30),
    Gpu("RTX 4090", (8, 9), 128, 99 * 1024, 24 << 30),
    Gpu("B200", (10, 0), 148, 227 * 1024, 180 << 30),
    Gpu("RTX 5090", (12, 0), 170, 99 * 1024, 32 << 30),
]
DEFAULT = SHAPES["qwen2.5-coder-1.5b"]
EVERY_PART = {"qkv_bias": True, "out_bias": True, "mlp_bias": True, "qk_norm": True, "windows": (0, 4096)}
PLANS = {
    **{name: Plan(spec, H100) for name, spec in SHAPES.items()},
    **{format: Plan(replace(DEFAULT, layer_format=format, head_format="fp8"), H100) for format in ("fp8", "int4")},
    "every part, fp16": Plan(make_spec(4096, 14336, 32, 8, 128, 32_000, dtype="float16", **EVERY_PART), H100),
    "heads of 96": Plan(make_spec(3072, 8192, 32, 32, 96, 32_064), H100),
    "traced": Plan(SHAPES["smollm2-135m"], H100, traced=True),
    **{gpu.name: Plan(DEFAULT, gpu) for gpu in OTHER_CARDS},
}


@pytest.mark.parametrize("name", PLANS)
def test_compiles_with_no_spill_stack_or_warning(name):
    for program in (decode_program, repack_program):
        log = compile_program(program(PLANS[name]), PLANS[name].gpu.capability)
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0", "0", "0"], log
        assert "warning" not in log
