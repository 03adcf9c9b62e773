"""What `--weights` does to a model's spec, and what the result is called."""

from dataclasses import replace
from typing import cast

from ..options import WEIGHT_FORMATS
from .spec import Format, ModelSpec


def quantised_spec(spec: ModelSpec, format: str | None) -> ModelSpec:
    """The layers in `format`, and the LM head in FP8. Experts that were published quantised stay as they are."""
    if format is None:
        return spec
    wanted = cast(Format, format)
    if spec.experts and not spec.experts.format:
        spec = spec.with_experts(format=wanted)
    return replace(spec, layer_format=wanted, head_format="fp8", tied=False)


def open_formats(spec: ModelSpec) -> tuple[str, ...]:
    """The values of `--weights` that a checkpoint takes: nothing is quantised twice."""
    return (spec.layer_format,) if spec.layer_format else WEIGHT_FORMATS


def format_name(spec: ModelSpec) -> str | None:
    """Such as "int4", or "fp8+mxfp4" where the experts have a format of their own. None is unquantised."""
    experts = spec.experts.format if spec.experts else None
    return f"{spec.format}+{experts}" if experts and experts != spec.format else spec.format


def weights_name(spec: ModelSpec, dtype: str) -> str:
    """What runs, and what it was widened from: "bfloat16", "int4" or "bfloat16 from Q4_K_M"."""
    return (format_name(spec) or dtype) + (f" from {spec.widened_from}" if spec.widened_from else "")


def widening_note(spec: ModelSpec) -> str | None:
    if not spec.widened_from:
        return None
    widened = f"The kernel can't hold these {spec.widened_from} weights as they are stored, so they are widened"
    if spec.layer_format:
        return f"{widened} and quantised again, to {spec.layer_format}, which adds both errors."
    return f"{widened}, and take the memory and time of unquantised ones."
