"""A benchmark's figures, as text and as JSON."""

import json
from dataclasses import asdict

from ..cuda.profile import Profile
from ..request import Sampling
from .compare import Report
from .measure import Measurement

FORMAT_VERSION = 1


def as_json(report: Report) -> str:
    return json.dumps(
        {
            "version": FORMAT_VERSION,
            **asdict(report.main),
            "streaming_bytes_per_second": report.streaming_bytes_per_second,
            "baselines": [{**asdict(lane), "speedup": report.speedup(lane)} for lane in report.baselines],
            "unavailable": report.unavailable,
            "profile": [asdict(stage) for stage in report.profile.by_stage()] if report.profile else None,
        }
    )


def as_text(report: Report) -> str:
    main = report.main
    rates = [run.tokens_per_second for run in main.runs]
    rows = {
        "Model": f"{main.model}, {'real' if main.real_weights else 'random'} weights, {main.weights}",
        "Backend": f"{main.backend} on {main.device}",
        "Workload": f"{main.context:,} prompt tokens, {_size(main)}, {_sampling(main.sampling)}",
        "Decode": f"{main.tokens_per_second:,.1f} tokens/s (runs from {min(rates):,.1f} to {max(rates):,.1f})",
        "First token": f"{main.first_token_ms:,.1f} ms",
        "Bandwidth": _bandwidth(report),
    }
    if main.peak_memory_bytes is not None:
        rows["Peak memory"] = f"{main.peak_memory_bytes / 1e9:,.2f} GB"
    lines = [f"{label:<14}{text}" for label, text in rows.items()]
    if report.baselines or report.unavailable:
        lines += ["", f"{'Baseline':<14}{'tokens/s':>10}{'first token':>14}   {main.backend} runs at"]
        lines += [_baseline(report, lane) for lane in report.baselines]
        lines += [f"{name:<14}did not run: {why}" for name, why in report.unavailable.items()]
    if report.profile:
        lines += ["", *_stages(report.profile)]
    return "\n".join(lines)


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


def _size(lane: Measurement) -> str:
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
    return f"{main.bytes_per_second / 1e9:,.1f} GB/s of weights and KV; {share}; {streaming}"


def _baseline(report: Report, lane: Measurement) -> str:
    main = report.main
    remarks = [_size(lane)] if _size(lane) != _size(main) else []
    if (lane.device, lane.weights) != (main.device, main.weights):
        remarks.append(f"{lane.weights} on {lane.device}")
    figures = f"{lane.tokens_per_second:>10,.1f}{lane.first_token_ms:>11,.1f} ms   {report.speedup(lane):.2f}x"
    return f"{lane.backend:<14}{figures}" + "".join(f" ({remark})" for remark in remarks)
