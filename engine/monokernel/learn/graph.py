"""A step as one CUDA graph: launching its thousands of small kernels would take longer than running them."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Outputs = TypeVar("Outputs")


class Graphed(Generic[Outputs]):
    """The first call runs the step and captures it, and later ones replay it. Outputs are valid until the next."""

    def __init__(self, step: Callable[..., Outputs]) -> None:
        self._step = step
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor], Outputs] | None = None

    def __call__(self, *inputs: Tensor) -> Outputs:
        if self._captured is None:
            return self._capture([each.clone() for each in inputs])
        graph, places, outputs = self._captured
        for place, each in zip(places, inputs, strict=True):
            place.copy_(each)
        graph.replay()
        return outputs

    def _capture(self, inputs: list[Tensor]) -> Outputs:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # What libraries set up for a stream, they must do before the capture.
            outputs = self._step(*inputs)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._captured = graph, inputs, self._step(*inputs)  # Capturing runs nothing.
        # A method would keep its owner in a cycle, for the collector to free during another capture, which that breaks.
        del self._step
        return outputs
