"""Lets CPU tensors pose as CUDA ones, and holds them to PyTorch's rules for mixing devices."""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .streams import index_of

CPU, PINNED = torch.device("cpu"), "pinned"
# These take any two devices.
_CROSSING = {"copy_", "view_as", "expand_as", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty"}
_placed = weakref.WeakSet()


def place(tensor, where):
    storage = tensor.untyped_storage()
    storage.place = where
    _placed.add(storage)
    return tensor


def card_of(tensor):
    """None on the host."""
    where = getattr(tensor.untyped_storage(), "place", None)
    return None if where == PINNED else where


def place_of(address):
    """A card, PINNED, or None for pageable or freed memory."""
    return next((each.place for each in list(_placed) if 0 <= address - each.data_ptr() <= each.nbytes()), None)


def allocated(card):
    return sum(each.nbytes() for each in list(_placed) if each.place == card)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Placement(TorchFunctionMode):
    """For one thread. Memory that a card leaves uninitialised is NaN in every format."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and (field := func.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            card = card_of(args[0])
            device = CPU if card is None else torch.device("cuda", card)
            return {"device": device, "is_cuda": card is not None, "is_cpu": card is None}[field]
        if name in ("to", "cpu", "cuda", "as_tensor") and isinstance(args[0], Tensor):
            return _moved(name, args[0], args[1:], kwargs)
        inputs = tensors_in((args, kwargs))
        card = _common_card(name, args, inputs)
        if name in ("numpy", "__array__") and card is not None:
            raise TypeError(f"can't convert a tensor on cuda:{card} to NumPy")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            card, kwargs["device"] = index_of(kwargs["device"]), CPU
        if (generator := kwargs.get("generator")) and getattr(generator, "card", None) != card:
            raise RuntimeError(f"{name} on card {card} got a generator of another device")
        where = PINNED if kwargs.pop("pin_memory", False) else card
        result = func(*args, **kwargs)
        old = [each.untyped_storage() for each in inputs]
        for tensor in tensors_in(result) if where is not None else ():
            if not any(tensor.untyped_storage() is each for each in old):
                place(tensor, where)
                if name in _UNINITIALISED:
                    tensor.untyped_storage().fill_(0xFF)
        return result


def _common_card(name, args, inputs):
    """A scalar on the host goes with any card, and so does an index."""
    if name in _CROSSING:
        return card_of(args[0])
    cards = {card_of(each) for each in inputs if each.ndim or card_of(each) is not None}
    if name == "__getitem__" and card_of(args[0]) is not None:
        cards.discard(None)
    if len(cards) > 1:
        raise RuntimeError(f"{name} expected all tensors on one device, and found them on {cards}")
    return next(iter(cards), None)


def _moved(name, tensor, args, kwargs):
    card, dtype = {"cpu": None, "cuda": torch.cuda.current_device()}.get(name, card_of(tensor)), tensor.dtype
    for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
        if isinstance(value, Tensor):
            card, dtype = card_of(value), value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif value is not None and not isinstance(value, bool):
            if str(value) == "meta":
                return tensor.to("meta", dtype)
            card = index_of(value)
    options = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
    moved = tensor.to(dtype, copy=card != card_of(tensor) or kwargs.get("copy", False), **options)
    return moved if card is None else place(moved, card)
