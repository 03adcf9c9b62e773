"""The docs' tables of GPU figures, as Markdown. Each public function is one, and its name is its marker's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from figure_cases import (
    BATCHES,
    CODER,
    CODER_FP8,
    CONTEXTS,
    DEVSTRAL,
    GEMMA_FP8,
    HYBRID,
    HYBRID_FP8,
    HYBRID_MOE_FP8,
    LANES,
    LARGE,
    LATENT,
    LLAMA,
    LONG_FP8_CACHE,
    OSS,
    OSS_LARGE,
    QWEN,
    QWEN_FP8,
    QWEN_INT4,
    SAMPLINGS,
    SMOL,
)

from monokernel.estimate.calculator import Calculator
from monokernel.estimate.costs import error_of, fit, left_out_errors
from monokernel.estimate.figures import Case, Figures
from monokernel.estimate.measurements import rows_of
from monokernel.estimate.report import as_text
from monokernel.estimate.subjects import of_shape
from monokernel.gpus import find_card
from monokernel.model.precision import format_name
from monokernel.model.presets import SHAPES

CARD = "H100"
_DENSE = (SMOL, LLAMA, QWEN, QWEN_FP8, QWEN_INT4, LARGE, HYBRID, DEVSTRAL, HYBRID_FP8, GEMMA_FP8)
_MODELS = (*_DENSE, CODER, CODER_FP8, HYBRID_MOE_FP8, LATENT, OSS, OSS_LARGE)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], words: int = 1) -> str:
    """The columns after the first `words` are numbers."""
    rule = "|" + "---|" * words + "--:|" * (len(header) - words)
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, rule, *others])


def _model(case: Case) -> str:
    return "SmolLM2-135M-Instruct" if case.real else case.shape


def _weights(case: Case) -> str:
    stored = "MXFP4 experts" if format_name(SHAPES[case.shape]) else "BF16"
    return "Real, " * case.real + (case.weights or stored)


def _rate(found: dict) -> str:
    return f"{found['tokens_per_second']:,.0f}"


def _share(found: dict) -> str:
    return f"{found['bandwidth_share']:.0%}" if "bandwidth_share" in found else ""


def _multiple(times: float) -> str:
    return f"{times:.{2 * (times < 10)}f}"


def _first_token(found: dict) -> str:
    milliseconds = found.get("first_token_ms")
    return "" if milliseconds is None else f"{milliseconds:,.{int(milliseconds < 10)}f} ms"


def _decoding(cases: dict) -> str:
    rows = (
        [_model(case), _weights(case), _rate(found), _share(found), _first_token(found)]
        for case in _MODELS
        if (found := cases.get(case))
    )
    return _table(["Model", "Weights", "Tokens/s", "Share of bandwidth", "First token"], rows, 2)


def headline(figures: Figures) -> str:
    cases = figures[CARD]

    def rates(*chosen: Case) -> str:
        return " / ".join(_rate(cases[case]) for case in chosen)

    prompts, edit = rates(replace(SMOL, workload="prompts")), rates(replace(QWEN_FP8, workload="edit"))
    rows = [
        ["SmolLM2-135M-Instruct", "Real, BF16", rates(SMOL), f"{prompts} on coding prompts"],
        ["Llama-3.2-1B's shape", "Random, BF16", rates(LLAMA), ""],
        ["Qwen2.5-Coder-1.5B's shape", "Random, BF16 / int4", rates(QWEN, QWEN_INT4), ""],
        ["The same", "Random, fp8", rates(QWEN_FP8), f"{edit} on a synthetic edit"],
        ["Qwen3.5-9B's shape", "Random, BF16", rates(HYBRID), ""],
        ["Qwen3.5-35B-A3B's shape", "Random, fp8", rates(HYBRID_MOE_FP8), ""],
        ["Qwen3-Coder-30B-A3B's shape", "Random, BF16 / fp8", rates(CODER, CODER_FP8), ""],
        ["gpt-oss-120b's shape", "Random, MXFP4 experts", rates(OSS_LARGE), ""],
    ]
    times = 1 / cases[replace(QWEN, backend="compiled")]["speedup"]
    return (
        f"{_table(['Model', 'Weights', 'Plain', 'With speculation'], rows, 2)}\n\n"
        f"On the 1.5B shape in BF16 that is {_share(cases[QWEN])} of the card's bandwidth, "
        f"and {times:.1f} times `torch.compile` with CUDA graphs."
    )


def decoding(figures: Figures) -> str:
    return _decoding(figures[CARD])


def decoding_h200(figures: Figures) -> str:
    return _decoding(figures["H200"])


def details(figures: Figures) -> str:
    cases, routed = figures[CARD], (CODER, OSS, OSS_LARGE)

    def effective(case: Case) -> str:
        count = SHAPES[case.shape].experts.count
        return f"{cases[case]['effective_share'] * count:.0f} of {count} for {case.shape}"

    cells = {
        "Peak memory": (
            f"{cases[c]['peak_memory_bytes'] / 1e9:.1f} GB for {c.shape}" for c in (QWEN, LARGE, OSS_LARGE)
        ),
        "First token of 2,048 prompt tokens": (
            f"{_first_token(cases[replace(case, context=2048)])} for {case.shape}" for case in (HYBRID, CODER, OSS)
        ),
        "Load balance, as the effective number of experts": map(effective, routed),
        f"Sampling on {QWEN.shape}": (
            f"{cases[replace(QWEN, sampling=options)]['speedup']:.1%} of greedy with `{options}`"
            for options in SAMPLINGS
        ),
        f"{QWEN.shape} with `--context 32000 --kv fp8`": [f"{_rate(cases[LONG_FP8_CACHE])} tokens/s"],
        f"{LARGE.shape} with `--ranks 4`": [f"{cases[replace(LARGE, ranks=4)]['speedup']:.0%} of one rank's speed"],
        f"{LANES.shape}, as eight ranks on the card": [
            f"{_rate(cases[LANES])} tokens/s, or {_share(cases[LANES])} of the bandwidth"
        ],
    }
    return _table(["Also measured", "Figure"], ([name, "; ".join(parts)] for name, parts in cells.items()), 2)


def baselines(figures: Figures) -> str:
    names = {"compiled": "`torch.compile` and CUDA graphs", "megakernels": "HazyResearch/Megakernels"}
    rows = (
        [names.get(case.backend, case.backend), _model(case), card, _rate(found), _multiple(1 / found["speedup"])]
        for backend in ("compiled", "megakernels", "transformers")
        for card, cases in figures.items()
        for case, found in cases.items()
        if case.backend == backend and "speedup" in found
    )
    return _table(["Baseline", "Model", "Card", "Its tokens/s", "monokernel's, as a multiple"], rows, 3)


def contexts_h200(figures: Figures) -> str:
    return contexts(figures, "H200")


def contexts(figures: Figures, card: str = CARD) -> str:
    found = [figures[card][replace(QWEN, context=context)] for context in CONTEXTS]
    rows = {"Tokens/s": _rate, "Share of bandwidth, with the KV cache": _share, "First token": _first_token}
    return _table(
        ["Prompt tokens", *(f"{n:,}" for n in CONTEXTS)], ([name, *map(f, found)] for name, f in rows.items())
    )


def speculation(figures: Figures) -> str:
    rows = []
    for case in (replace(model, workload=name) for model in _MODELS for name in ("prompts", "edit", "miss")):
        if found := figures[CARD].get(case):
            workload = f"`{case.workload}`"
            if "left_out" in found:
                workload += f": {found['runs']} answers, and {found['left_out']} left out as loops"
            ratios = f"{found['speedup']:.2f}", f"{found['tokens_per_step']:.2f}"
            rows.append([_model(case), _weights(case), workload, _rate(found), *ratios])
    return _table(["Model", "Weights", "Workload", "Tokens/s", "Times plain", "Tokens a step"], rows, 3)


def batches(figures: Figures) -> str:
    def cell(case: Case) -> str:
        rate = figures[CARD][case]["tokens_per_second"]
        return f"{rate:,.0f}; {rate * case.batch:,.0f}"

    rows = ([c.shape, _weights(c), *(cell(replace(c, batch=n)) for n in BATCHES)] for c in (QWEN, CODER, OSS))
    return _table(["Shape", "Weights", *(f"Batch of {n}" for n in BATCHES)], rows, 2)


def stages(figures: Figures) -> str:
    traces = {case: found["stage_microseconds"] for case, found in figures[CARD].items() if case.profile}
    names = list(dict.fromkeys(name for trace in traces.values() for name in trace))
    rows = ([c.shape, _weights(c), *(f"{trace.get(n, 0):.0f}" for n in names)] for c, trace in traces.items())
    return _table(["Shape", "Weights", *("QKV" if n == "qkv" else n[0].upper() + n[1:] for n in names)], rows, 2)


def estimate_example(figures: Figures) -> str:
    estimate = Calculator(rows_of(figures)).estimate(of_shape(CODER.shape), find_card("4090"), weights="int4")
    return (
        f"```console\n$ monokernel estimate --shape {CODER.shape} --gpu 4090 --weights int4\n{as_text(estimate)}\n```"
    )


def estimate_costs(figures: Figures) -> str:
    rows = rows_of(figures)
    cards = Calculator(rows).measured_cards
    costs = [fit(rows, card) for card in cards]
    exchanges = "Five a layer; one more with a router, and one more beyond 2,048 positions"
    lines = [
        ["An exchange between blocks", exchanges, *(f"{c.hand_offs * 1e6:.2f} µs" for c in costs)],
        ["Weights read below the datasheet's rate", "Second at that rate", *(f"{c.weights:.2f} s" for c in costs)],
        ["Dequantising", "Gigabyte that quantising saves", *(f"{c.unpacking * 1e15:.0f} µs" for c in costs)],
        ["The KV cache read below that rate", "Second at that rate", *(f"{c.cache:.2f} s" for c in costs)],
        ["Waiting for a router's choice", "Routed layer", *(f"{c.routing * 1e6:.1f} µs" for c in costs)],
    ]
    return _table(["Cost", "For each", *cards], lines, 2)


def estimate_errors(figures: Figures) -> str:
    rows = rows_of(figures)
    projecting = fit([row for row in rows if row.gpu == CARD], CARD)

    def span(errors: list[float]) -> str:
        return f"{min(errors):+.0%} to {max(errors):+.0%}; median size {sorted(map(abs, errors))[len(errors) // 2]:.0%}"

    by_shape, lines = left_out_errors(rows, lambda row: row.shape), []
    for card in Calculator(rows).measured_cards:
        own = {row: error for row, error in zip(rows, by_shape, strict=True) if row.gpu == card}
        projected = "" if card == CARD else span([error_of(projecting, row) for row in own])
        cases = f"{len(own)}, of {len({row.shape for row in own})} shapes"
        lines.append([card, cases, span(list(own.values())), projected])
    return _table(["Card", "Cases", "With the case's shape left out", f"As a projection from the {CARD}"], lines, 4)
