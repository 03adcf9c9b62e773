"""Refuses a model that can't run on this machine, from its spec alone, so before its weights are downloaded."""

import gc
from dataclasses import replace

import torch

from ..backends.base import ForeignSpec
from ..backends.cuda.plan import plan_ranks
from ..backends.cuda.probe import check_torch_build, probe
from ..backends.pytorch.backend import device_name, working_dtype
from ..errors import BackendError, RequestError
from ..model.budget import LEAST_CONTEXT, host_bytes
from ..model.kv import with_kv
from ..model.memory import cache_bytes, gigabytes, remedy
from ..model.placement import ONE_CARD, Placement, cards_needed
from ..model.precision import format_name, open_formats, quantised_spec
from ..model.spec import ModelSpec
from ..options import DEFAULT_CONTEXT_CAP

_ELSEWHERE = "`monokernel estimate` shows what it needs of a card"


def as_likely_stored(spec: ModelSpec) -> ModelSpec:
    """A config that says FP32, or nothing, often comes with 16-bit weights, and those run as they are stored."""
    return replace(spec, dtype="bfloat16") if spec.dtype == "float32" else spec


def check_memory(
    model: str, spec: ModelSpec, backend: str, weights: str | None, context: int | None, placement: Placement = ONE_CARD
) -> None:
    """`spec` is the stored model's. Only what surely can't run is refused, so a load that passes may still fail.

    Without a `context`, a backend with a pool will take all that fits, so only the least must.
    """
    if torch.cuda.is_available():
        check_torch_build()
        default = min(spec.max_positions, DEFAULT_CONTEXT_CAP if backend == "compiled" else LEAST_CONTEXT)
        _check_gpu(model, spec, backend, weights, context or default, placement)
    elif backend != "monokernel":
        _check_host(model, quantised_spec(spec, weights))


def check_foreign_memory(model: str, spec: ForeignSpec) -> None:
    """The weights alone: transformers' cache grows with the text."""
    if not torch.cuda.is_available():
        return _check_host(model, spec)
    check_torch_build()
    device, free = torch.device("cuda"), _free_gpu_bytes()
    dtype = working_dtype(spec.dtype, device)
    if (need := spec.parameters * getattr(torch, dtype).itemsize) > free:
        raise BackendError(
            f"{model} needs {gigabytes(need)} of GPU memory in {dtype} on transformers, and {device_name(device)} has "
            f"{gigabytes(free)} free; no --weights or --context would make it fit"
        )


def _check_gpu(
    model: str, spec: ModelSpec, backend: str, weights: str | None, context: int, placement: Placement
) -> None:
    device, free = torch.device("cuda"), _free_gpu_bytes()
    free = min([free, *(torch.cuda.mem_get_info(index)[0] for index in range(1, placement.gpus))])
    dtype = working_dtype(spec.dtype, device)
    value_bytes: int = getattr(torch, dtype).itemsize

    def packed(format: str | None, tokens: int) -> int:
        return placement.card_bytes(quantised_spec(spec, format), tokens)

    def expanded(format: str | None, tokens: int) -> int:
        cached = 0 if backend == "transformers" else cache_bytes(spec, tokens) // 2  # Its cache grows with the text.
        return (quantised_spec(spec, format).parameters + cached) * value_bytes

    wanted = quantised_spec(spec, weights)
    refusal = _kernel_refusal(wanted, placement) if backend in ("auto", "monokernel") else None
    if refusal and backend == "monokernel":
        raise BackendError(f"The kernel can't run {model}: {refusal}")
    kernel = backend in ("auto", "monokernel") and not refusal
    need = packed if kernel else expanded
    if need(weights, context) <= free or (backend == "auto" and expanded(weights, context) <= free):
        return
    formats = [
        each for each in open_formats(spec) if kernel and not _kernel_refusal(quantised_spec(spec, each), placement)
    ]
    fixes = [remedy(need, free, weights, context, formats)]
    if kernel and not spec.kv_format and (halved := placement.card_bytes(with_kv(wanted, "fp8"), context)) <= free:
        fixes.insert(0, f"--kv fp8 ({gigabytes(halved)})")
    cards = cards_needed(wanted, context, free, lambda each: not _kernel_refusal(wanted, each)) if kernel else None
    if cards and cards > placement.gpus:
        fixes.append(f"--gpus {cards}" + " on a machine with that many cards" * (cards > torch.cuda.device_count()))
    fix = " or ".join(filter(None, fixes))
    fix = f"it would fit with {fix}" if fix else "no --weights or --context would make it fit"
    each_card = f" on each of {placement.gpus} GPUs" if placement.gpus > 1 else ""
    held = (format_name(wanted) or "16 bits") if kernel else dtype
    held += f" (widened from {spec.widened_from})" if spec.widened_from else ""
    expands = "" if kernel else ". Only the monokernel backend saves memory by quantised weights"
    subject = f"The kernel can't run {model}: {refusal}. On PyTorch it" if refusal else model
    raise BackendError(
        f"{subject} needs {gigabytes(need(weights, context))} of GPU memory{each_card} in {held} with a context of "
        f"{context:,} tokens, and {device_name(device)} has {gigabytes(free)} free; {fix}{expands}"
    )


def _kernel_refusal(spec: ModelSpec, placement: Placement) -> str | None:
    try:
        plan_ranks(spec, [probe()] * placement.gpus, placement.ranks)
    except (BackendError, RequestError) as error:
        return str(error).rstrip(".")
    return None


def _free_gpu_bytes() -> int:
    """With what PyTorch holds and does not use."""
    gc.collect()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def _check_host(model: str, spec: ModelSpec | ForeignSpec) -> None:
    """The KV cache takes memory only as it fills, and other programs may give way, so neither counts."""
    dtype = working_dtype(spec.dtype, torch.device("cpu"))
    need, most = (
        spec.parameters * getattr(torch, dtype).itemsize,
        host_bytes(swap=True),
    )  # Outside Linux swap grows on demand.
    if most is not None and need > most:
        raise BackendError(
            f"{model} needs {gigabytes(need)} of memory in {dtype}, and this machine has {gigabytes(most)}, swap "
            f"included; no --weights or --context would make it fit, since a CPU runs every format as {dtype}. "
            f"{_ELSEWHERE}"
        )
