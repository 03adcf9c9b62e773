"""What prefill's ranks exchange, by copies between their cards. Each function replaces the ranks' outputs in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...reference.lanes import Crossing
from .link import Link

_SCATTERED_BYTES = 1 << 21  # From this size all cards' links matter more than the number of copies.


def all_reduce(link: Link, partials: Sequence[Tensor]) -> None:
    """Adds in rank order and in FP32, so the bits don't depend on which card adds which tokens."""
    first, cards = partials[0], len(link.cards)
    owners = cards if first.numel() * first.element_size() >= _SCATTERED_BYTES else 1
    for owner, pieces in enumerate(zip(*(partial.chunk(owners) for partial in partials), strict=True)):
        gathered = gather(link, pieces, link.cards[owner].device)
        total = sum(gathered[1:], gathered[0].float()).to(first.dtype)
        for piece in pieces:
            link.copy(piece, total)


def cross_lanes(link: Link, crossing: Crossing, partials: Sequence[Tensor]) -> None:
    """Each lane gets its update."""
    updates = crossing.updates(gather(link, partials, partials[0].device)[:, :, 0].transpose(0, 1))
    for partial, update in zip(partials, torch.split(updates.to(partials[0].dtype), 1, 1), strict=True):
        link.copy(partial, update)


def gather(link: Link, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stacked."""
    gathered = tensors[0].new_empty((len(tensors), *tensors[0].shape), device=device)
    for target, source in zip(gathered, tensors, strict=True):
        link.copy(target, source)
    return gathered
