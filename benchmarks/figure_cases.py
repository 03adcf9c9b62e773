"""The cases that benchmarks/figures.py measures, by the load that they share, and their targets on an H100."""

from dataclasses import dataclass, field, replace

from monokernel.estimate.figures import Case

SMOL, QWEN = Case("smollm2-135m", real=True), Case("qwen2.5-coder-1.5b")
LLAMA, LARGE = Case("llama-3.2-1b"), Case("qwen2.5-coder-7b")
CODER, OSS, OSS_LARGE = Case("qwen3-coder-30b-a3b"), Case("gpt-oss-20b"), Case("gpt-oss-120b")
QWEN_FP8, QWEN_INT4 = replace(QWEN, weights="fp8"), replace(QWEN, weights="int4")
CODER_FP8 = replace(CODER, weights="fp8")
HYBRID, DEVSTRAL, LATENT = Case("qwen3.5-9b"), Case("devstral-small-2"), Case("glm-4.7-flash")
HYBRID_FP8, GEMMA_FP8, HYBRID_MOE_FP8 = (
    Case(shape, weights="fp8") for shape in ("qwen3.5-27b", "gemma-4-31b", "qwen3.5-35b-a3b")
)
LANES, LONG_FP8_CACHE = Case("laneformer-2b"), replace(QWEN, context=32_000, kv="fp8")
SAMPLINGS = ("--top-k 20 --top-p 0.8 --repetition-penalty 1.1", "--top-p 0.8")
CONTEXTS, BATCHES = (2048, 4096, 8192, 16_384, 32_000), (2, 4, 8)
# Routing that keeps to a few experts would be served from L2, and its speed would not count.
EVEN_ROUTING = {"effective_share": 0.6}
CHEAP_MISS = {"speedup": 0.97}
# 1.15 times the 7B shape's weights, its KV cache, and 1 GB.
LARGE_MEMORY = 1.15 * 2 * 7_615_616_512 + 57_344 * 640 + 1e9


@dataclass(frozen=True)
class Trial:
    case: Case
    runs: int  # Timed, after a warm-up. The longer a run, the less they differ, and the fewer it takes.
    at_least: dict[str, float] = field(default_factory=dict)
    at_most: dict[str, float] = field(default_factory=dict)


def rate(least: float) -> dict[str, float]:
    return {"tokens_per_second": least}


def short(case: Case, mean_context: int = 384) -> Trial:
    """For the calculator alone. Each of its costs shows in two shapes or more, so that leaving one out keeps it."""
    return Trial(replace(case, context=mean_context - 128, tokens=256), 1)


def with_experts(case: Case, least: float, *more: Trial) -> list[Trial]:
    return [
        Trial(case, 2, rate(least) | EVEN_ROUTING),
        Trial(replace(case, context=2048), 1),
        Trial(replace(case, workload="edit"), 1, {"speedup": 1}),
        Trial(replace(case, workload="miss"), 1, CHEAP_MISS),
        *(Trial(replace(case, batch=n), 1) for n in BATCHES),
        *more,
    ]


def baseline(case: Case, backend: str, **targets: dict[str, float]) -> list[Trial]:
    """At some 40 tokens/s, the usual 512 would keep transformers busy for long."""
    return [Trial(replace(case, backend=backend, tokens=64 if backend == "transformers" else 512), 3, **targets)]


_CONTEXT_TARGETS = {
    2048: {"at_most": {"first_token_ms": 35}},
    8192: {"at_least": rate(780)},
    32_000: {"at_least": {"bandwidth_share": 0.7}},
}
# Each inner list is one load. A case with sampling, ranks or a baseline follows its plain case, for the ratio.
GROUPS: dict[str, list[list[Trial]]] = {
    "dense": [
        [
            Trial(SMOL, 5, rate(3000)),
            Trial(replace(SMOL, workload="prompts"), 1, rate(3700) | {"speedup": 1.25}),
            Trial(replace(SMOL, workload="edit"), 5, rate(8000)),
            Trial(replace(SMOL, workload="miss"), 5, CHEAP_MISS),
        ],
        [
            Trial(QWEN, 5, rate(920), {"first_token_ms": 10}),
            *(Trial(replace(QWEN, sampling=options), 2, {"speedup": 0.95}) for options in SAMPLINGS),
            Trial(replace(QWEN, workload="miss"), 2, CHEAP_MISS),
            Trial(replace(QWEN, profile=True), 1),
        ],
        [
            *(Trial(replace(QWEN, context=n), 2, **_CONTEXT_TARGETS.get(n, {})) for n in CONTEXTS),
            *(Trial(replace(QWEN, batch=n), 1, {4: rate(700), 8: rate(550)}.get(n, {})) for n in BATCHES),
        ],
        [Trial(QWEN_FP8, 3, rate(1550)), Trial(replace(QWEN_FP8, workload="edit"), 2, rate(3500))],
        [
            Trial(QWEN_INT4, 3, rate(2000)),
            Trial(replace(QWEN_INT4, workload="miss"), 2, CHEAP_MISS),
            Trial(replace(QWEN_INT4, profile=True), 1),
        ],
        [Trial(LLAMA, 3, rate(1180)), short(LLAMA, 8192)],
        [Trial(LARGE, 2, {"bandwidth_share": 0.88}, {"peak_memory_bytes": LARGE_MEMORY})],
        [Trial(replace(SMOL, real=False, profile=True), 1)],
    ],
    "experts": [
        with_experts(OSS, 550),
        with_experts(CODER, 400, short(CODER, 8192)),
        [Trial(CODER_FP8, 2, rate(600) | EVEN_ROUTING)],
        [Trial(OSS_LARGE, 2, rate(380) | EVEN_ROUTING), Trial(replace(OSS_LARGE, workload="miss"), 1, CHEAP_MISS)],
    ],
    "families": [
        [
            Trial(HYBRID, 2, {"bandwidth_share": 0.88}),
            Trial(replace(HYBRID, context=2048), 1, {}, {"first_token_ms": 90}),
        ],
        [Trial(DEVSTRAL, 1, {"bandwidth_share": 0.88})],
        *([Trial(case, 1, {"bandwidth_share": 0.85})] for case in (HYBRID_FP8, GEMMA_FP8)),
        [Trial(LATENT, 2, rate(330) | EVEN_ROUTING)],
        [Trial(HYBRID_MOE_FP8, 2, rate(600) | EVEN_ROUTING)],
    ],
    "calculator": [
        *([short(replace(LLAMA, weights=weights))] for weights in ("fp8", "int4")),
        *([short(Case(shape))] for shape in ("qwen2.5-coder-0.5b", "qwen3-0.6b")),
    ],
    "long": [
        [Trial(replace(QWEN, context=32_000), 2, {"bandwidth_share": 0.85})],
        [Trial(LONG_FP8_CACHE, 2, rate(760))],
        [Trial(replace(CODER, context=2048), 2, {}, {"first_token_ms": 70})],
    ],
    "ranks": [
        [Trial(LARGE, 2)],
        [Trial(replace(LARGE, ranks=4), 2, {"speedup": 0.85})],
        [Trial(LANES, 3, {"bandwidth_share": 0.85})],
    ],
    "baselines": [
        *([Trial(case, runs)] for case, runs in ((SMOL, 5), (QWEN, 5), (OSS, 2), (CODER, 2))),
        baseline(SMOL, "compiled"),
        baseline(QWEN, "compiled", at_most={"speedup": 1 / 1.6}),
        *(baseline(case, "transformers") for case in (SMOL, QWEN, OSS, CODER)),
    ],
}
USUAL_GROUPS = ("dense", "experts", "families", "calculator", "long", "ranks")
