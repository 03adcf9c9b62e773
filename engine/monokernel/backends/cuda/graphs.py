"""CUDA graphs and events, for prefill."""

from collections.abc import Callable

import torch

Work = Callable[[], None]


class Recorder:
    """Turns work into CUDA graphs that share one pool of memory."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # Libraries set themselves up on first use, which a graph can't record.
            torch.cuda.empty_cache()  # Or its memory would stay reserved beside the graph's.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return graph.replay


class Pacer:
    """Keeps the host at most two layers ahead of the GPU, so that a cancel finds little work queued."""

    def __init__(self) -> None:
        self._events = [torch.cuda.Event(), torch.cuda.Event()]  # type: ignore[no-untyped-call]

    def mark(self) -> None:
        self._events.reverse()
        self._events[0].record()
        self._events[1].synchronize()
