"""Builds the backend that was asked for, or the fastest one that runs here, and says why."""

import gc
from functools import partial
from typing import Any

import torch

from ..errors import BackendError, DeviceLostError, RequestError
from ..model.kv import kv_note
from ..model.placement import ONE_CARD, Placement
from ..model.precision import format_name, widening_note
from ..model.spec import ModelSpec
from ..options import BACKENDS, BASELINES, CPU_MODEL, DEFAULT_CONTEXT_CAP, GPU_MODEL, KV_FORMATS, MOST_BATCH, Progress
from ..weights.base import Weights
from ..weights.drafter import DrafterWeights
from .base import Backend, ForeignSpec
from .failures import explain
from .pytorch import packed


def default_model() -> str:
    return GPU_MODEL if torch.cuda.is_available() else CPU_MODEL


def resolve(name: str, placement: Placement) -> str:
    """Only the kernel has ranks, so with them `auto` has nothing to fall back to. Fails as `check_available` does."""
    if not placement.flag or name not in BACKENDS:
        check_available(name)
        return name
    if name not in ("auto", "monokernel"):
        raise RequestError(f"{placement.flag} needs the monokernel backend, not {name}; leave one out", "backend")
    try:
        check_available("monokernel")
    except BackendError as error:
        raise BackendError(f"{placement.flag} needs the CUDA kernel, which can't run here: {error}") from error
    if placement.gpus > 1 and (seen := torch.cuda.device_count()) < placement.gpus:
        raise BackendError(
            f"{placement.flag} needs that many GPUs, and PyTorch sees {seen}; check CUDA_VISIBLE_DEVICES"
        )
    return "monokernel"


def check_available(name: str) -> None:
    """Fails before a download would be wasted."""
    if name not in BACKENDS:
        raise RequestError(f"backend is {name!r}; use one of {', '.join(BACKENDS)}", "backend")
    if name == "monokernel":
        from .cuda.probe import probe

        probe()


def check_context(spec: ModelSpec | ForeignSpec, context: int | None) -> None:
    if context is not None and (type(context) is not int or not 2 <= context <= spec.max_positions):
        raise RequestError(f"context is {context!r}; this model takes 2 to {spec.max_positions} tokens", "context")


def choose_context(spec: ModelSpec | ForeignSpec, context: int | None) -> int:
    """For a backend without a pool. One with a pool takes None for the model's own, or all that fits."""
    check_context(spec, context)
    return context or min(spec.max_positions, DEFAULT_CONTEXT_CAP)


def check_kv(name: str, kv: str | None) -> None:
    if kv is not None and kv not in KV_FORMATS:
        raise RequestError(f"kv is {kv!r}; use {' or '.join(KV_FORMATS)}, or leave it out", "kv")
    if kv and name in BASELINES:
        raise RequestError(f"The {name} backend has no {kv} KV cache; leave --kv out", "kv")


def check_sharing(speculate: bool, max_batch: int | None) -> None:
    if type(speculate) is not bool:
        raise RequestError(f"speculate is {speculate!r}; use true or false", "speculate")
    if max_batch is not None and (type(max_batch) is not int or not 1 <= max_batch <= MOST_BATCH):
        raise RequestError(f"max_batch is {max_batch!r}; use a whole number from 1 to {MOST_BATCH}", "max_batch")


def drafts_with_mtp(name: str, spec: ModelSpec) -> bool:
    """The kernel does, and on a CPU the pytorch backend's one-pass verifier."""
    if name == "monokernel" or torch.cuda.is_available():
        return name in ("auto", "monokernel")
    return name in ("auto", "pytorch") and packed.suits(spec, torch.device("cpu"))


def build(
    name: str,
    weights: Weights,
    context: int | None,
    progress: Progress | None,
    speculate: bool,
    max_batch: int | None,
    *,
    drafter: DrafterWeights | None = None,
    placement: Placement = ONE_CARD,
) -> tuple[Backend, str | None]:
    """The backend, and a note on any fallback or conversion."""
    name = resolve(name, placement) if placement.flag else name
    attempt = partial(
        _build,
        weights=weights,
        context=context,
        progress=progress,
        speculate=speculate,
        batch=max_batch,
        drafter=drafter,
        placement=placement,
    )
    notes = []
    backend = None
    if name == "auto":
        try:
            backend = attempt("monokernel")
        except DeviceLostError:
            raise
        except BackendError as error:
            notes.append(f"Running on PyTorch, not the CUDA kernel: {str(error).rstrip('.')}.")
        if backend is None and torch.cuda.is_available():
            gc.collect()  # The failed attempt's tensors.
            torch.cuda.empty_cache()
    backend = backend or attempt("pytorch" if name == "auto" else name)
    notes += getattr(backend, "notes", ())
    if (placement.ranks or 1) > placement.gpus and not weights.spec.lanes:
        notes.append("Ranks that share a card are for testing: their speed says little about that of several cards.")
    if backend.name == "monokernel" and speculate and backend.ngram_table is None:
        notes.append("Speculation is off: this card has too little shared memory for several tokens of this model.")
    if drafter and not getattr(backend, "drafter", None):
        notes.append(f"Here the {backend.name} backend runs without the learned drafter ({drafter.name}).")
    if backend.max_batch < (max_batch or 1):
        notes.append(f"Here the {backend.name} backend decodes {backend.max_batch} at a time, not {max_batch}.")
    notes += filter(None, [widening_note(weights.spec), kv_note(weights.spec)])
    if (format := format_name(weights.spec)) and backend.name != "monokernel":
        notes.append(f"This backend expands the {format} weights to {backend.dtype}, so they save no time or memory.")
    elif backend.dtype != weights.spec.dtype:
        notes.append(f"The {weights.spec.dtype} weights run as {backend.dtype}, which suits this backend and device.")
    return backend, " ".join(notes) or None


def weight_bytes_per_token(backend: Backend, spec: ModelSpec | ForeignSpec) -> int:
    """Only the kernel keeps quantised weights small."""
    value_bytes: int = getattr(torch, backend.dtype).itemsize
    if backend.name == "monokernel" and isinstance(spec, ModelSpec):
        return spec.weight_bytes_per_token(value_bytes)
    return spec.parameters_per_token * value_bytes


def _build(
    name: str,
    weights: Weights,
    context: int | None,
    progress: Progress | None,
    speculate: bool,
    batch: int | None,
    drafter: DrafterWeights | None,
    placement: Placement,
) -> Backend:
    check_available(name)
    if weights.spec.lanes and name in BASELINES:
        raise BackendError(f"The {name} backend does not run a model with lanes")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if name == "monokernel":
            from .cuda.backend import KernelBackend

            options: dict[str, Any] = {"speculate": speculate, "max_batch": batch, "drafter": drafter}
            if (ranks := placement.ranks_for(weights.spec)) > 1:
                options |= {"gpus": placement.gpus, "ranks": ranks}
            return KernelBackend(weights, context, progress, **options)
        if name == "compiled":
            from .baselines.compiled import CompiledBackend

            return CompiledBackend(weights, context or choose_context(weights.spec, None), device, progress)
        if name == "transformers":
            from .baselines.transformers import TransformersBackend

            return TransformersBackend.of(weights, context or choose_context(weights.spec, None), device, progress)
        from .pytorch.backend import EagerBackend

        return EagerBackend(weights, context, device, progress, speculate=speculate, drafter=drafter)
    except Exception as error:
        raise explain(error)  # noqa: B904 - explain() sets the cause
