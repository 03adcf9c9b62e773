"""A benchmark's figures, as text and as JSON."""

import json
from dataclasses import asdict

from ..backends.cuda.profile import Profile
from ..request import Sampling
from ..runtime.info import kv_label
from .compare import Report
from .measure import Measurement
from .routing import Routing
from .setup import Setup
from .speculation import Comparison, Pair, Totals

FORMAT_VERSION = 1


def as_json(report: Report) -> str:
    return json.dumps(
        {
            "version": FORMAT_VERSION,
            "workload": "plain",
            **asdict(report.main),
            "streaming_bytes_per_second": report.streaming_bytes_per_second,
            "baselines": [{**asdict(lane), "speedup": report.speedup(lane)} for lane in report.baselines],
            "unavailable": report.unavailable,
            "profile": [asdict(stage) for stage in report.profile.by_stage()] if report.profile else None,
        }
    )


def as_text(report: Report) -> str:
    main = report.main
    rows = {
        **_setup(main),
        "Workload": f"{main.context:,} prompt tokens, {_size(main)}, {_sampling(main.sampling)}",
        "Decode": _decode(main),
        "First token": f"{main.first_token_ms:,.1f} ms",
        "Bandwidth": _bandwidth(report),
    }
    if main.routing:
        rows["Routing"] = _routing(main.routing, main.batch)
    if main.peak_memory_bytes is not None:
        rows["Peak memory"] = f"{main.peak_memory_bytes / 1e9:,.2f} GB" + " on the fullest card" * (main.gpus > 1)
    lines = _labelled(rows)
    if report.baselines or report.unavailable:
        lines += ["", f"{'Baseline':<14}{'tokens/s':>10}{'first token':>14}   {main.backend} runs at"]
        lines += [_baseline(report, lane) for lane in report.baselines]
        lines += [f"{name:<14}did not run: {why}" for name, why in report.unavailable.items()]
    if report.profile:
        lines += ["", *_stages(report.profile)]
    return "\n".join(lines)


def comparison_as_json(comparison: Comparison) -> str:
    return json.dumps({"version": FORMAT_VERSION, **asdict(comparison)})


def comparison_as_text(found: Comparison) -> str:
    runs, sampling = found.runs, _sampling(found.sampling)
    if found.context is None:
        size = f"up to {found.tokens:,} new tokens, {sampling}; all the tokens over all the time"
    else:
        size = f"{found.context:,} prompt tokens, {_size(found)}, {sampling}"
    drafted = f"{found.drafted_tokens:,} of {sum(run.tokens for run in runs):,} tokens were accepted drafts"
    rows = {
        **_setup(found),
        "Workload": found.label,
        "": size,
        "Decode": f"{found.tokens_per_second:,.1f} tokens/s with speculation, {found.speedup:.1%} of plain",
        "Plain": f"{found.plain_tokens_per_second:,.1f} tokens/s without, for the same text",
        "Steps": f"{found.tokens_per_step:.2f} tokens a step; {drafted}",
    }
    if found.context is None:
        rows["Left out"] = f"{len(found.left_out)} of {len(found.left_out) + len(runs)} answers"
    else:
        accepted, rejected = found.accepted_prediction_tokens, found.rejected_prediction_tokens
        rows["Prediction"] = f"{accepted:,} of its drafts accepted, {rejected:,} rejected"
    if found.speculation_note:
        rows["Note"] = found.speculation_note
    width = 2 + max(map(len, [*(run.name for run in runs), *found.left_out]))
    headings = "".join(f"{heading:>12}" for heading in ("tokens", "a step", "tokens/s", "plain"))
    table = [" " * width + headings, *(_pair(run, width) for run in runs)]
    table += [f"{name:<{width}}left out: {why}" for name, why in found.left_out.items()]
    groups = [f"{'Group':<14}{name}: {_group(totals)}" for name, totals in found.groups.items()]
    return "\n".join([*_labelled(rows), *groups, "", *table])


def subject(setup: Setup) -> str:
    format = f"quantised to {setup.weights}" if setup.quantised else f"{setup.weights}, not quantised"
    format = setup.weights if " from " in setup.weights else format  # They were widened.
    return f"{setup.model}, {'real' if setup.real_weights else 'random'} weights, {format}{kv_label(setup.kv)}"


def _setup(setup: Setup) -> dict[str, str]:
    batch = f"a batch of {setup.batch}" if setup.batch > 1 else "one request at a time"
    mode = f"speculation {'on' if setup.speculation else 'off'}, {batch}"
    rows = {"Model": subject(setup), "Backend": f"{setup.backend} on {setup.device}, {mode}"}
    return rows | ({"Drafter": setup.drafter or "none learned; n-grams alone"} if setup.speculation else {})


def _labelled(rows: dict[str, str]) -> list[str]:
    return [f"{label:<14}{text}" for label, text in rows.items()]


def _pair(run: Pair, width: int) -> str:
    rates = f"{run.tokens_per_second:>12,.1f}{run.plain_tokens_per_second:>12,.1f}"
    return f"{run.name:<{width}}{run.tokens:>12,}{run.tokens / run.steps:>12.2f}{rates}"


def _group(totals: Totals) -> str:
    rates = f"{totals.tokens_per_second:,.1f} tokens/s against {totals.plain_tokens_per_second:,.1f} plain"
    return f"{rates}, {totals.tokens_per_step:.2f} tokens a step, in {totals.answers:,} answers"


def _decode(main: Measurement) -> str:
    rates = [run.tokens_per_second for run in main.runs]
    spread = f"(runs from {min(rates):,.1f} to {max(rates):,.1f})"
    if main.batch == 1:
        return f"{main.tokens_per_second:,.1f} tokens/s {spread}"
    timed = min(last - first + 1 for run in main.runs for first, last in run.spans)
    total = f"{main.total_tokens_per_second:,.1f} in total, over the {timed:,} or more tokens that all made together"
    return f"{main.tokens_per_second:,.1f} tokens/s each {spread}; {total}"


def _stages(profile: Profile) -> list[str]:
    stages = profile.by_stage()
    rows: dict[str, tuple[float, ...]] = {
        stage.name: (stage.elapsed, stage.hand_off, stage.weights, stage.working) for stage in stages
    }
    rows["one token"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    headings = ("elapsed", "hand-off wait", "weight wait", "working")
    return [
        f"{'Stage':<14}" + "".join(f"{heading:>15}" for heading in headings),
        *(f"{name:<14}" + "".join(f"{time:>15,.1f}" for time in times) for name, times in rows.items()),
        "Microseconds in a traced build, summed over the layers. The last three are means over the blocks.",
    ]


def _size(lane: Measurement | Comparison) -> str:
    return f"{lane.tokens:,} new tokens, median of {len(lane.runs)} after a warm-up"


def _sampling(sampling: Sampling) -> str:
    changed = [f"{name} {value}" for name, value in vars(sampling).items() if value != getattr(Sampling(), name)]
    return ", ".join(changed if sampling.temperature else ["greedy", *changed])


def _bandwidth(report: Report) -> str:
    main = report.main
    share = "the datasheet figure is unknown"
    if main.peak_bandwidth and main.bandwidth_share is not None:
        share = f"{main.bandwidth_share:.1%} of the datasheet's {main.peak_bandwidth / 1e9:,.0f} GB/s"
    streaming = f"a plain read streams {report.streaming_bytes_per_second / 1e9:,.1f} GB/s"
    streaming += " on one card" * (main.gpus > 1)
    return f"{main.bytes_per_second / 1e9:,.1f} GB/s of weights and KV; {share}; {streaming}"


def _routing(routing: Routing, batch: int) -> str:
    step = f", about {routing.experts_per_step:.1f} a step" if batch > 1 else ""
    return (
        f"{routing.active} of {routing.experts} experts a token{step}; {routing.used_share:.1%} were used, "
        f"as evenly as {routing.effective_experts:.1f} ({routing.least_effective_experts:.1f} in the narrowest layer)"
    )


def _baseline(report: Report, lane: Measurement) -> str:
    main = report.main
    remarks = [_size(lane)] if _size(lane) != _size(main) else []
    if (lane.device, lane.weights) != (main.device, main.weights):
        remarks.append(f"{lane.weights} on {lane.device}")
    if lane.kv != main.kv:
        remarks.append("its KV cache is not quantised")
    if lane.quantised:
        remarks.append(f"{lane.weights} expanded at load")
    figures = f"{lane.tokens_per_second:>10,.1f}{lane.first_token_ms:>11,.1f} ms   {report.speedup(lane):.2f}x"
    return f"{lane.backend:<14}{figures}" + "".join(f" ({remark})" for remark in remarks)
