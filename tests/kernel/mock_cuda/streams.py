"""A thread's current card and stream. Only a cooperative launch runs behind the host."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import torch

_thread = threading.local()
_streams = WeakSet()


def current_device():
    return getattr(_thread, "card", 0)


def index_of(device):
    """Its card, or None for the host."""
    device = torch.device("cuda", device) if isinstance(device, int | None) else torch.device(device)
    if device.type != "cuda":
        return None
    return current_device() if device.index is None else device.index


class Device:
    def __init__(self, device):
        self._card = index_of(device)

    def __enter__(self):
        self._before, _thread.card = current_device(), self._card

    def __exit__(self, *error):
        _thread.card = self._before


class Stream:
    def __init__(self, device=None, priority=0):
        self.card, self.cuda_stream = index_of(device), id(self)
        self._worker, self._running = ThreadPoolExecutor(1), None
        _streams.add(self)

    def submit(self, run):
        self._running = self._worker.submit(run)

    def query(self):
        ended = not self._running or self._running.done()
        if ended and self._running and not self._running.result():
            raise RuntimeError("CUDA error: unspecified launch failure")
        return ended

    def synchronize(self):
        if self._running:
            self._running.result()

    def wait_stream(self, other):
        other.synchronize()


class Event:
    def record(self):
        pass

    def synchronize(self):
        pass


@cache
def _default_stream(card):
    stream = Stream(card)
    stream.cuda_stream = 0
    return stream


def current_stream(device=None):
    own, card = getattr(_thread, "stream", None), index_of(device)
    return own if own and own.card == card else _default_stream(card)


@contextmanager
def on_stream(stream):
    before, _thread.stream = getattr(_thread, "stream", None), stream
    try:
        with Device(stream.card):
            yield
    finally:
        _thread.stream = before


def synchronize(device=None):
    for stream in list(_streams):
        if stream.card == index_of(device):
            stream.synchronize()
