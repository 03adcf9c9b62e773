"""What stands behind a figure, so that none is quoted without it."""

from dataclasses import dataclass
from typing import Any

from ..runtime.info import Info, speculation_note


@dataclass(frozen=True)
class Setup:
    model: str
    real_weights: bool
    weights: str
    quantised: bool
    speculation: bool
    speculation_note: str | None
    drafter: str | None  # The learned one, where speculation has one.
    batch: int
    backend: str
    device: str
    note: str | None
    gpus: int
    ranks: int
    kv: str | None


def setup_fields(info: Info, *, speculation: bool, batch: int) -> dict[str, Any]:
    return {
        **{name: getattr(info, name) for name in ("model", "real_weights", "weights", "backend", "device", "note")},
        **{name: getattr(info, name) for name in ("gpus", "ranks", "kv")},
        "quantised": info.weights != info.dtype,
        "speculation": speculation,
        "speculation_note": speculation_note(info.backend, info.one_pass) if speculation else None,
        "drafter": info.drafter if speculation else None,
        "batch": batch,
    }
