"""An estimate in words, and as JSON."""

import json
from dataclasses import asdict

from ..model.memory import gigabytes
from .calculator import Estimate

_VERSION = 1


def as_json(estimate: Estimate) -> str:
    return json.dumps({"version": _VERSION, **asdict(estimate)})


def as_text(estimate: Estimate) -> str:
    rows = [f"{label:<19}{value}" for label, value in (("Estimate", _speed(estimate)), *figures(estimate))]
    reasons = [f"Not run: {reason}" for reason in estimate.not_run.values()]
    return "\n".join([title(estimate), *rows, "", *reasons, *estimate.notes])


def title(estimate: Estimate) -> str:
    cards = f"{estimate.gpus} x {estimate.gpu}" if estimate.gpus > 1 else f"one {estimate.gpu}"
    cache = f" with an {estimate.kv} KV cache" if estimate.kv else ""
    return f"{estimate.model} in {estimate.weights} on {cards}, at a context of {estimate.context:,}{cache}"


def _speed(estimate: Estimate) -> str:
    return f"{_rate(estimate.tokens_per_second)} ({'; '.join(marks(estimate))})"


def marks(estimate: Estimate) -> list[str]:
    """What must go wherever its speed does."""
    subjects = {"model": "model", "gpu": "card", "gpus": "GPU count"}
    basis = "a projection" if estimate.projection else "fitted to a measurement"
    if estimate.tokens_per_step > 1:
        basis += f", with speculation at {estimate.tokens_per_step:g} tokens a step"
    return [basis, *(f"{subjects[key]} not run" for key in estimate.not_run), *["does not fit"] * (not estimate.fits)]


def figures(estimate: Estimate) -> list[tuple[str, str]]:
    measured = estimate.measured_tokens_per_second
    parts = f"{_bytes(estimate.weight_bytes_per_token)} of weights, {_bytes(estimate.kv_bytes_per_token)} of KV cache"
    return [
        ("Measured", _rate(measured) if measured else "no"),
        ("Bandwidth limit", f"{_rate(estimate.bandwidth_limit)} at {estimate.peak_bandwidth / 1e12:.2f} TB/s"),
        ("Fixed cost", f"{estimate.fixed_microseconds_per_layer:.1f} µs a layer"),
        ("Active parameters", f"{_count(estimate.active_parameters)} of {_count(estimate.parameters)}"),
        ("Bytes per token", f"{_bytes(estimate.bytes_per_token)}: {parts}"),
        ("Fits", _fit(estimate)),
    ]


def _fit(estimate: Estimate) -> str:
    sizes = f"it needs {gigabytes(estimate.needed_bytes)} of {estimate.memory_bytes / 1e9:,.0f} GB"
    if estimate.fits:
        return f"yes: {sizes}"
    if estimate.needed_bytes <= estimate.memory_bytes:
        return f"no: {sizes}, but the kernel's plan fails on this card"
    return f"no: {sizes}" + (f", and would fit with {estimate.would_fit_with}" if estimate.would_fit_with else "")


def _rate(value: float) -> str:
    return f"{value:,.{int(value < 100)}f} tokens/s"


def _count(value: int) -> str:
    return f"{value / 1e9:,.2f}B" if value >= 1e9 else f"{value / 1e6:.1f}M"


def _bytes(value: int) -> str:
    return f"{value / 1e9:,.2f} GB" if value >= 1e9 else f"{value / 1e6:.1f} MB"
