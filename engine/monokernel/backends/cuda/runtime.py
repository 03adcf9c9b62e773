"""Compiles and launches through CuPy. All memory is held by PyTorch's tensors.

Short kernels go to PyTorch's current stream, among its own. The decode kernel has a stream to itself, which first waits
for the current one.
"""

import ctypes
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ...errors import BackendError, DeviceLostError
from .arguments import Argument
from .probe import Gpu, import_cupy, probe
from .source import Program

Kernel = Callable[[Argument], None]
_PEER_ACCESS_ALREADY_ENABLED = 704  # A cudaError_t.


class Runtime(Protocol):
    """What the backend needs of a GPU. The tests have a second one, which runs the same kernels on the CPU."""

    gpu: Gpu
    device: torch.device

    def compile(self, program: Program) -> Kernel:
        """The kernel returns as soon as it is queued."""
        ...

    def host_memory(self, count: int, dtype: torch.dtype) -> Tensor:
        """Zeros that the host and a running kernel can both reach."""
        ...

    def peer_memory(self, size: int) -> Tensor:
        """Zeroed bytes on this card, which any card that can `reach` it may write."""
        ...

    def reach(self, other: "Runtime") -> bool:
        """Turns on peer access to another card, if the driver offers it."""
        ...

    def wait_for(self, others: Iterable["Runtime"]) -> None:
        """The next decode launch waits for what is queued on these cards too."""
        ...

    def active(self) -> AbstractContextManager[object]:
        """Makes this card PyTorch's current one."""
        ...

    def free_bytes(self) -> int: ...

    def idle(self) -> bool:
        """Whether the decode kernel has ended. Raises DeviceLostError if it ended in a fault."""
        ...


class CudaRuntime:
    """Of PyTorch's current card."""

    def __init__(self) -> None:
        self.gpu = probe()
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._cupy = import_cupy(torch.version.cuda or "")
        self._stream = torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]
        self._cupy_stream = self._cupy.cuda.Stream.from_external(self._stream)
        self._others: dict[int, Any] = {0: self._cupy.cuda.Stream.null}

    def compile(self, program: Program) -> Kernel:
        cupy = self._cupy
        kernel = cupy.RawKernel(
            program.source, program.name, program.options, enable_cooperative_groups=program.cooperative
        )
        try:
            with cupy.cuda.Device(self.device.index):  # Another thread starts on the first card.
                kernel.compile()
                kernel.max_dynamic_shared_size_bytes = program.shared_bytes
        except (cupy.cuda.compiler.CompileException, RuntimeError, OSError) as error:
            raise BackendError(f"the {program.name} kernel did not compile for {self.gpu.name}: {error}") from error

        def launch(arguments: Argument) -> None:
            if torch.cuda.current_device() != self.device.index:
                with self.active():
                    return launch(arguments)
            by_value = np.frombuffer(arguments, f"V{ctypes.sizeof(arguments)}").copy()  # type: ignore[call-overload]
            current = torch.cuda.current_stream(self.device)
            if program.cooperative:
                self._stream.wait_stream(current)
            try:
                with self._cupy_stream if program.cooperative else self._borrowed(current):
                    grid = program.blocks, program.rows
                    kernel(grid, (program.threads,), (by_value,), shared_mem=program.shared_bytes)
            except cupy.cuda.driver.CUDADriverError as error:
                self.idle()
                raise BackendError(f"{self.gpu.name} refused to launch {program.blocks} blocks: {error}") from error

        return launch

    def _borrowed(self, stream: torch.cuda.Stream) -> Any:
        if stream.cuda_stream not in self._others:
            self._others[stream.cuda_stream] = self._cupy.cuda.Stream.from_external(stream)
        return self._others[stream.cuda_stream]

    def host_memory(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, dtype=dtype, pin_memory=True)

    def peer_memory(self, size: int) -> Tensor:
        with self.active():  # From cudaMalloc itself: peer access does not reach PyTorch's expandable segments.
            memory = self._cupy.cuda.MemoryPointer(self._cupy.cuda.Memory(size), 0)
            return torch.as_tensor(self._cupy.ndarray(size, np.uint8, memory), device=self.device).zero_()

    def reach(self, other: Runtime) -> bool:
        cuda = self._cupy.cuda.runtime
        if not cuda.deviceCanAccessPeer(self.device.index, other.device.index):
            return False
        try:
            with self.active():
                cuda.deviceEnablePeerAccess(other.device.index)
        except cuda.CUDARuntimeError as error:
            return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
        return True

    def wait_for(self, others: Iterable[Runtime]) -> None:
        for other in others:
            self._stream.wait_stream(torch.cuda.current_stream(other.device))

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def idle(self) -> bool:
        try:
            return bool(self._stream.query())
        except RuntimeError as error:
            raise DeviceLostError(f"{self.gpu.name} failed: {str(error).splitlines()[0]}") from error


def open_cards(count: int) -> list[Runtime]:
    """PyTorch's current card, and the first of the others."""
    cards: list[Runtime] = [CudaRuntime()]
    others = [index for index in range(torch.cuda.device_count()) if index != cards[0].device.index]
    for index in others[: count - 1]:
        with torch.cuda.device(index):
            cards.append(CudaRuntime())
    return cards
