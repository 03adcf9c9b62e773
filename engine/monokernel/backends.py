"""Builds the backend that was asked for, or the fastest one that runs here, and says why."""

import gc
from collections.abc import Callable

import torch

from .backend import Backend, Progress
from .choices import BACKENDS, CPU_MODEL, DEFAULT_CONTEXT_CAP, GPU_MODEL
from .errors import BackendError, DeviceLostError, RequestError
from .faults import explain
from .spec import ModelSpec
from .weights import Weights


def default_model() -> str:
    return GPU_MODEL if torch.cuda.is_available() else CPU_MODEL


def check_available(name: str) -> None:
    """Fails before a download would be wasted."""
    if name not in BACKENDS:
        raise RequestError(f"backend is {name!r}; use one of {', '.join(BACKENDS)}", "backend")
    if name == "monokernel":
        from .cuda.probe import probe

        probe()


def choose_context(spec: ModelSpec, context: int | None) -> int:
    if context is None:
        return min(spec.max_positions, DEFAULT_CONTEXT_CAP)
    if type(context) is not int or not 2 <= context <= spec.max_positions:
        raise RequestError(f"context is {context!r}; this model takes 2 to {spec.max_positions} tokens", "context")
    return context


def build(name: str, weights: Weights, context: int, progress: Progress | None) -> tuple[Backend, str | None]:
    """The backend, and a note on any fallback or conversion."""
    notes = []
    backend = None
    if name == "auto":
        try:
            backend = _build("monokernel", weights, context, progress)
        except DeviceLostError:
            raise
        except BackendError as error:
            notes.append(f"Running on PyTorch, not the CUDA kernel: {str(error).rstrip('.')}.")
        if backend is None and torch.cuda.is_available():
            gc.collect()  # The failed attempt's tensors.
            torch.cuda.empty_cache()
    backend = backend or _build("pytorch" if name == "auto" else name, weights, context, progress)
    if (format := weights.spec.layer_format) and backend.name != "monokernel":
        notes.append(f"This backend expands the {format} weights to {backend.dtype}, so they save no time or memory.")
    elif backend.dtype != weights.spec.dtype:
        notes.append(f"The {weights.spec.dtype} weights run as {backend.dtype}, which suits this backend and device.")
    return backend, " ".join(notes) or None


def weight_bytes_per_token(backend: Backend, spec: ModelSpec) -> int:
    """Only the kernel keeps quantised weights small."""
    value_bytes: int = getattr(torch, backend.dtype).itemsize
    if backend.name == "monokernel":
        return spec.weight_bytes_per_token(value_bytes)
    return spec.parameters_per_token * value_bytes


def _build(name: str, weights: Weights, context: int, progress: Progress | None) -> Backend:
    check_available(name)
    try:
        if name == "monokernel":
            from .cuda.backend import KernelBackend

            return KernelBackend(weights, context, progress)
        return _pytorch_class(name)(
            weights, context, torch.device("cuda" if torch.cuda.is_available() else "cpu"), progress
        )
    except Exception as error:
        raise explain(error)  # noqa: B904 - explain() sets the cause


def _pytorch_class(name: str) -> Callable[[Weights, int, torch.device, Progress | None], Backend]:
    if name == "compiled":
        from .baselines.compiled import CompiledBackend

        return CompiledBackend
    if name == "transformers":
        from .baselines.transformers import TransformersBackend

        return TransformersBackend
    from .eager.backend import EagerBackend

    return EagerBackend
