"""Turns whatever a backend raises into one message for the user."""

import torch

from ..errors import BackendError, DeviceLostError, MonokernelError


def explain(error: Exception, has_context: bool = True) -> MonokernelError:
    """`has_context` tells whether the user can choose a context."""
    if isinstance(error, MonokernelError):
        return error
    detail = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    explained: MonokernelError
    if place := _exhausted(error):
        remedy = " and context; use a shorter context (--context) or" if has_context else "; use"
        explained = BackendError(
            f"There is too little {place} for this model{remedy} a smaller model, or close other programs"
        )
    elif _context_is_lost():
        explained = DeviceLostError(f"The GPU context was lost ({detail}); restart the process")
    else:
        explained = BackendError(f"The backend failed ({detail})")
    explained.__cause__ = error
    return explained


def _exhausted(error: Exception) -> str | None:
    """PyTorch, cuBLAS, CuPy and the driver each report it in their own way."""
    message = f"{type(error).__name__} {error}".lower().replace("_", " ")
    if any(sign in message for sign in ("outofmemory", "out of memory", "status alloc failed")):
        return "GPU memory"
    return "memory" if isinstance(error, MemoryError) or "can't allocate memory" in message else None


def _context_is_lost() -> bool:
    """After a fault such as an illegal address, every CUDA call fails."""
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
