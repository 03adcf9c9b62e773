"""How much memory a run took, and how fast this device's memory can be read at all."""

import gc
import sys
from time import perf_counter

import torch


def release_memory() -> None:
    """Hand back what closed engines held, and start a new peak."""
    gc.collect()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
        for device in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(device)


def peak_memory() -> int | None:
    """Bytes that torch allocated on the fullest GPU, loading included; on the CPU, the process's peak resident size."""
    if torch.cuda.is_available():
        return max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def streaming_rate() -> float:
    """Bytes per second of the quickest of a few plain reads through a buffer far larger than any cache."""
    on_gpu = torch.cuda.is_available()
    size = min(2**32, torch.cuda.mem_get_info()[0] // 2) if on_gpu else 2**29
    buffer = torch.ones(size // 4, device="cuda" if on_gpu else "cpu")
    seconds = []
    for _ in range(5):
        start = perf_counter()
        buffer.sum().item()
        seconds.append(perf_counter() - start)
    return buffer.nbytes / min(seconds)
