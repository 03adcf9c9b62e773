"""What CudaRuntime uses of CuPy, on the emulator. A launch checks its card, its stream and every pointer."""

import ctypes
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from monokernel.backends.cuda import arguments
from monokernel.backends.cuda.source import Program
from tests.kernel import emulator

from .graphs import capturing
from .placement import PINNED, place_of
from .streams import Device, current_device, current_stream

_thread = threading.local()


class _NeverRaisedError(Exception):
    pass


class _Stream(nullcontext):
    def __init__(self, external=None):
        self.external = external

    def __enter__(self):
        _thread.stream = self.external


class _RawKernel:
    def __init__(self, reached, source, name, options, enable_cooperative_groups):
        self._reached, self._run = reached, None
        self._source, self._name, self._cooperative = source, name, enable_cooperative_groups
        self._struct = getattr(arguments, "Launch" if name == "decode" else name.title().replace("_", ""))

    def compile(self):
        self._card = current_device()

    def __call__(self, grid, threads, values, shared_mem):
        card, stream, graph = current_device(), _thread.stream, capturing()
        assert card == self._card, f"{self._name} was compiled for card {self._card}, and launched on {card}"
        assert not stream or stream.card == card, f"{self._name} was launched on another card's stream"
        assert not graph or (graph.card, stream) == (card, current_stream()), f"the graph would miss {self._name}"
        argument = (self._struct * (values[0].nbytes // ctypes.sizeof(self._struct))).from_buffer_copy(values[0])
        for field, address in _pointers("", argument):
            where = place_of(address) if address else card
            assert where in (card, PINNED) or (card, where) in self._reached, f"card {card} can't reach {field}"
        program = Program(self._name, self._source, grid[0], threads[0], shared_mem, self._cooperative, rows=grid[1])
        self._run = self._run or emulator.load(program)
        run = partial(self._run, ctypes.byref(argument), -1)
        if self._cooperative:
            stream.submit(run)
        elif graph:
            graph.nodes.append(run)
        else:
            assert run()


def _pointers(name, value, kind=None):
    if kind is ctypes.c_void_p:
        yield name, value
    elif isinstance(value, ctypes.Array):
        for each in value:
            yield from _pointers(name, each, value._type_)
    elif isinstance(value, ctypes.Structure):
        for field, own in value._fields_:
            yield from _pointers(field, getattr(value, field), own)


def mock_cupy(shared_bytes, peer_access):
    reached = set()
    attributes = {"CooperativeLaunch": 1, "MaxSharedMemoryPerBlockOptin": shared_bytes}
    cuda = SimpleNamespace(
        Device=type("Device", (Device,), {"attributes": attributes}),
        Stream=SimpleNamespace(from_external=_Stream, null=_Stream()),
        Memory=partial(torch.empty, dtype=torch.uint8, device="cuda"),
        MemoryPointer=lambda memory, offset: memory,
        nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
        compiler=SimpleNamespace(CompileException=_NeverRaisedError),
        driver=SimpleNamespace(CUDADriverError=_NeverRaisedError),
        runtime=SimpleNamespace(
            deviceCanAccessPeer=lambda card, other: peer_access,
            deviceEnablePeerAccess=lambda other: reached.add((current_device(), other)),
            CUDARuntimeError=_NeverRaisedError,
        ),
    )
    return SimpleNamespace(RawKernel=partial(_RawKernel, reached), cuda=cuda, ndarray=lambda size, dtype, data: data)
