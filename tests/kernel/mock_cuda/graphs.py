"""A CUDA graph on the CPU. It replays operators and launches on the tensors and numbers that it recorded."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .placement import card_of, tensors_in

aten = torch.ops.aten
_READ_BACK = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal}
_SHAPED_BY_VALUES = {aten.nonzero, aten.masked_select, aten.bincount, aten._unique2}
_thread = threading.local()


def capturing():
    """The graph that this thread records, if any."""
    return getattr(_thread, "graph", None)


def _needs_the_host(func, args):
    if func.overloadpacket is aten.lift_fresh:  # Of a Python list, or of a number, which needs no copy.
        return args[0].ndim > 0
    if func is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return func.overloadpacket in _READ_BACK | _SHAPED_BY_VALUES


class Graph(TorchDispatchMode):
    def capture_begin(self, pool=None, **options):
        self.card, self.nodes = torch.cuda.current_device(), []
        _thread.graph = self.__enter__()

    def capture_end(self):
        _thread.graph = None
        self.__exit__(None, None, None)

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for node in self.nodes:
                node()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, tensors_in((args, kwargs))
        if _needs_the_host(func, args):
            raise RuntimeError(f"{func} is not permitted while a stream is capturing")
        if others := set(map(card_of, inputs)) - {self.card, None}:
            raise RuntimeError(f"{func} runs on card {min(others)}, so the graph of card {self.card} would miss it")
        result, old = func(*args, **kwargs), {each.untyped_storage().data_ptr() for each in inputs}
        fresh = {at: each for at, each in enumerate(tensors_in(result)) if each.untyped_storage().data_ptr() not in old}

        def node():
            again = tensors_in(func(*args, **kwargs))
            for at, kept in fresh.items():
                kept.copy_(again[at])

        if func._schema.is_mutable or (fresh and "empty" not in func.name()):
            self.nodes.append(node)
        return result
