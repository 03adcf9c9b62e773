"""Mock cards, on which the host's CUDA code runs as it is: devices, streams, graphs and peer access.

They show a tensor or a pointer on the wrong device, and work that a graph can't record. They show no race or speed.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from monokernel.backends.cuda import probe, runtime
from monokernel.reference import attention

from . import streams
from .cupy import mock_cupy
from .graphs import Graph
from .placement import Placement, allocated

NAME = "mock card"


@contextmanager
def mock_cards(count=1, sms=8, shared_bytes=227 << 10, memory_bytes=8 << 30, peer_access=True):
    """For this thread, and those that start meanwhile."""
    cupy, bootstrap = mock_cupy(shared_bytes, peer_access), threading.Thread._bootstrap_inner

    def with_placement(thread):
        with Placement():
            bootstrap(thread)

    with pytest.MonkeyPatch.context() as patch, Placement():
        for name, value in _torch_cuda(count, sms, memory_bytes).items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
        patch.setattr(torch, "Generator", _Generator)
        patch.setattr(attention, "_flash", _flash)
        patch.setattr(threading.Thread, "_bootstrap_inner", with_placement)
        for module in (probe, runtime):
            patch.setattr(module, "import_cupy", lambda version: cupy)
        yield


def _torch_cuda(count, sms, memory_bytes):
    def used(device=None):
        return allocated(streams.index_of(device))

    card = SimpleNamespace(name=NAME, major=9, minor=0, multi_processor_count=sms, total_memory=memory_bytes)
    without_effect = "empty_cache", "graph_pool_handle", "manual_seed_all", "reset_peak_memory_stats"
    return {
        **dict.fromkeys(without_effect, lambda *_: None),
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), used),
        "mem_get_info": lambda device=None: (memory_bytes - used(device), memory_bytes),
        "device_count": lambda: count,
        "get_device_properties": lambda device=None: card,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "current_device": streams.current_device,
        "current_stream": streams.current_stream,
        "device": streams.Device,
        "stream": streams.on_stream,
        "synchronize": streams.synchronize,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "CUDAGraph": Graph,
    }


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.card = streams.index_of(device)

    @property
    def device(self):
        return torch.device("cpu") if self.card is None else torch.device("cuda", self.card)


def _flash(queries, keys, values, window, scale):
    """FlashAttention loads 16 bytes at a time."""
    for part in (queries, keys, values):
        assert (part.dtype, part.stride(-1), part.data_ptr() % 16) == (queries.dtype, 1, 0)
        assert all(stride % 8 == 0 or size == 1 for stride, size in zip(part.stride()[:-1], part.shape, strict=False))
    group, places = queries.shape[1] // keys.shape[1], torch.arange(keys.shape[2], device=keys.device)
    k, v = (part[0, :, None].float().expand(-1, group, -1, -1).flatten(0, 1) for part in (keys, values))
    behind, scores = places[-queries.shape[2] :, None] - places, queries[0].float() @ k.mT
    scores *= scale or queries.shape[-1] ** -0.5
    scores.masked_fill_((behind < 0) | (behind >= (window or len(places))), -torch.inf)
    return (scores.softmax(-1) @ v).to(queries.dtype).transpose(0, 1).contiguous(), scores.logsumexp(-1)
