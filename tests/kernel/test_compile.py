"""NVRTC builds every specialisation with all its state in registers: a spill on the per-layer path is slow."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from monokernel.backends.cuda.plan import Plan, multi_token, plan_ranks
from monokernel.backends.cuda.probe import Gpu
from monokernel.backends.cuda.source import (
    decode_program,
    delta_prefill_program,
    link_test_program,
    moe_prefill_program,
    pointwise_program,
    repack_program,
)
from monokernel.learn.student import drafter_shape
from monokernel.model.kv import with_kv
from monokernel.model.precision import quantised_spec
from monokernel.model.presets import SHAPES
from tests.support.mixes import as_q4_k_m
from tests.support.specs import make_spec, routed_spec

from .nvrtc import compile_program
from .rig import EVERY_PART

H100 = Gpu("H100", (9, 0), 132, 227 * 1024, 80 << 30)
OTHER_CARDS = [
    Gpu("A100", (8, 0), 108, 163 * 1024, 40 << 30),
    Gpu("RTX 3060", (8, 6), 28, 99 * 1024, 12 << 30),
    Gpu("RTX 4090", (8, 9), 128, 99 * 1024, 24 << 30),
    Gpu("B200", (10, 0), 148, 227 * 1024, 180 << 30),
    Gpu("RTX 5090", (12, 0), 170, 99 * 1024, 32 << 30),
]
DEFAULT = SHAPES["qwen2.5-coder-1.5b"]
UNUSUAL = make_spec(4096, 14336, 32, 8, 128, 32_000, (0, 4096), dtype="float16", **EVERY_PART)
MIXED = routed_spec(128, 8, 768, hidden=2048, heads=32, vocab=32_000, windows=(0, 0, 0), dense_layers={0: 6144})
PLANS = {
    **{name: plan_ranks(spec, [H100]) for name, spec in SHAPES.items()},
    **{format: Plan(replace(DEFAULT, layer_format=format, head_format="fp8"), H100) for format in ("fp8", "int4")},
    "fp8 cache": Plan(with_kv(DEFAULT, "fp8"), H100),
    "fp8 cache on an RTX 3060": Plan(with_kv(DEFAULT, "fp8"), OTHER_CARDS[1]),
    "every part, fp16": Plan(UNUSUAL, H100),
    "heads of 96": Plan(make_spec(3072, 8192, 32, 32, 96, 32_064), H100),
    "traced": Plan(SHAPES["smollm2-135m"], H100, traced=True),
    **{gpu.name: Plan(DEFAULT, gpu) for gpu in OTHER_CARDS},
    "int4 on an RTX 4090": Plan(quantised_spec(DEFAULT, "int4"), OTHER_CARDS[2]),
    "fp8 experts": Plan(quantised_spec(SHAPES["qwen3-coder-30b-a3b"], "fp8"), H100),
    "gpt-oss-20b on an RTX 4090": Plan(SHAPES["gpt-oss-20b"], OTHER_CARDS[2]),
    "a wide MLP in int4 on an RTX 4090": Plan(quantised_spec(SHAPES["qwen2.5-coder-32b"], "int4"), OTHER_CARDS[2]),
    "Q4_K_M": Plan(as_q4_k_m(SHAPES["smollm2-1.7b"]), H100),
    "Q4_K_M experts": Plan(as_q4_k_m(SHAPES["qwen3-coder-30b-a3b"]), H100),
    "dense layers among routed ones": Plan(MIXED, H100),
    "4 ranks on a card": plan_ranks(SHAPES["qwen2.5-coder-7b"], [H100], 4),
    "experts on 2 cards": plan_ranks(SHAPES["qwen3-coder-30b-a3b"], [H100] * 2),
}


BUILDS = {
    "single": decode_program,
    "multi": lambda plan: decode_program(multi_token(plan)),
    "drafter": lambda plan: decode_program(multi_token(plan, drafter_shape(plan.spec, 512))),
    "repack": repack_program,
    "experts": moe_prefill_program,
    "staged experts": lambda plan: moe_prefill_program(plan, staged=True),
    "delta rule": delta_prefill_program,
    "link": link_test_program,
    "pointwise": pointwise_program,
}
# A multi-token kernel takes three times as long. Between them, these have every stage, format and producer.
ALWAYS = {
    *((name, "multi") for name in ("smollm2-135m", "qwen3-coder-30b-a3b", "gpt-oss-20b", "fp8", "int4")),
    *((name, "multi") for name in ("every part, fp16", "RTX 3060", "RTX 5090", "qwen3.5-9b", "glm-4.7-flash")),
    ("qwen2.5-coder-1.5b", "drafter"),
}
DRAFTED = {"smollm2-135m", "smollm2-1.7b", "qwen2.5-coder-1.5b", "fp8", "int4", "gpt-oss-20b", "RTX 4090", "RTX 5090"}
TWO_REGISTERS_SHORT = {("qwen3-coder-30b-a3b", "multi"), ("4 ranks on a card", "multi")}
ON_FEW_CORES = [pytest.mark.skip(reason="the other multi-token kernels need four cores")] if os.cpu_count() < 4 else []
CASES = [
    pytest.param(
        name, build, marks=ON_FEW_CORES if build in ("multi", "drafter") and (name, build) not in ALWAYS else []
    )
    for name in PLANS
    for build in BUILDS
    if (build != "experts" or PLANS[name].spec.experts)
    and (build != "delta rule" or PLANS[name].spec.state_values)
    and (build != "drafter" or name in DRAFTED)
    and (build != "pointwise" or name in ("every part, fp16", "RTX 3060"))
    and (build != "staged experts" or name in ("qwen3-coder-30b-a3b", "gpt-oss-20b"))
    and (build != "link" or PLANS[name].ranks > 1)
]


@pytest.fixture(scope="module")
def logs(request):
    """The selected tests' compilations, on every core."""
    items = [item for item in request.session.items if "logs" in item.fixturenames]
    cases = [item.callspec.params for item in items if not item.get_closest_marker("skip")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield {
            (name, build): pool.submit(compile_program, BUILDS[build](PLANS[name]), PLANS[name].gpu.capability)
            for name, build in ((case["name"], case["build"]) for case in cases)
        }


@pytest.mark.parametrize(("name", "build"), CASES)
def test_compiles_with_no_spill_stack_or_warning(logs, name, build):
    log = logs[name, build].result()
    stack, stores, loads = map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log))
    assert multi_token(PLANS[name]).step_tokens > 1
    assert "warning" not in log
    crowded = PLANS[name].gpu.capability < (9, 0) or any(mixer.exchanges_output for mixer in PLANS[name].mixers)
    if build in ("single", "multi", "drafter") and crowded:
        assert stack <= (48 if build == "single" else 128), log  # See Settings, in docs/kernel.md.
    elif (name, build) in TWO_REGISTERS_SHORT:
        assert stack <= 8, log
    else:
        assert (stack, stores, loads) == (0, 0, 0), log
