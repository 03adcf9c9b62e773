"""What `--weights` does to a model's spec, and what the result is called."""

from dataclasses import replace
from typing import cast

from ..options import WEIGHT_FORMATS
from .spec import OF_EXPERTS, Format, LayerSpec, ModelSpec


def quantised_spec(spec: ModelSpec, format: str | None) -> ModelSpec:
    """The layers in `format`, and the LM head in FP8. What was published quantised stays as it is."""
    if format is None:
        return spec
    wanted = cast(Format, format)
    if not spec.format:  # The calculator pictures a quantised model's 16-bit release by dropping its formats.
        spec = replace(spec, head_format=None, partly_widened=None)
    if spec.experts and not spec.experts.format:
        spec = _without_exceptions(spec, of_experts=True).with_experts(format=wanted)
    if format not in _options_for(spec.layer_format):
        spec = replace(_without_exceptions(spec, of_experts=False), layer_format=wanted, stored_as=None)
    return spec if spec.head_format else replace(spec, head_format="fp8", tied=False)


def open_formats(spec: ModelSpec) -> tuple[str, ...]:
    """The values of `--weights` that a checkpoint takes: nothing is quantised twice."""
    return _options_for(spec.layer_format) if spec.layer_format else WEIGHT_FORMATS


def option_for(format: Format) -> str:
    """The name of its kind, which is a value of `--weights` if we can make that kind."""
    return format.removesuffix("_g32").removesuffix("_short")


def format_name(spec: ModelSpec) -> str | None:
    """Such as "int4", "Q4_K_M", or "fp8+mxfp4" where the experts have a format of their own. None is unquantised."""
    formats = (spec.layer_format, spec.experts.format if spec.experts else None)
    return spec.stored_as or "+".join(dict.fromkeys(each.removesuffix("_short") for each in formats if each)) or None


def weights_name(spec: ModelSpec, dtype: str) -> str:
    """What runs, and what it was widened from: "bfloat16", "int4" or "bfloat16 from Q2_K"."""
    return (format_name(spec) or dtype) + (f" from {spec.widened_from}" if spec.widened_from else "")


def widening_note(spec: ModelSpec) -> str | None:
    if spec.partly_widened:
        return f"Widened to 16 bits, since the kernel can't hold them as they are stored: {spec.partly_widened}."
    if not spec.widened_from:
        return None
    widened = f"The kernel can't hold these {spec.widened_from} weights as they are stored, so they are widened"
    if spec.layer_format:
        return f"{widened} and quantised again, to {spec.layer_format}, which adds both errors."
    return f"{widened}, and take the memory and time of unquantised ones."


def _options_for(format: Format | None) -> tuple[str, ...]:
    return tuple(option for option in WEIGHT_FORMATS if format and option == option_for(format))


def _without_exceptions(spec: ModelSpec, of_experts: bool) -> ModelSpec:
    def kept(layer: LayerSpec) -> LayerSpec:
        formats = tuple(each for each in layer.formats if each[0].startswith(OF_EXPERTS) != of_experts)
        return replace(layer, formats=formats) if layer.formats else layer

    return spec.with_layers(map(kept, spec.layers))
