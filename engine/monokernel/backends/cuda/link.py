"""How ranks reach each other: where their inboxes lie, and a test of that with real data at load."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...errors import BackendError, DeviceLostError
from . import arguments
from .plan import Plan
from .runtime import Runtime
from .source import link_test_program

Memory = Literal["device", "host"]  # Of the inboxes. Host memory is pinned, and every card reaches it over PCIe.
TEST_ROUNDS, TEST_SECONDS = 200, 1.5  # The limit of one wait stays under a display driver's.
_HUNG_SECONDS = 60


class LinkError(BackendError):
    """Data came late or wrong. The cards themselves still work."""


@dataclass(frozen=True)
class Link:
    cards: Sequence[Runtime]
    memory: Memory = "device"
    exchange_seconds: float | None = None  # Of one all-reduce's traffic, as its test measured.

    def start_together(self) -> None:
        """No card's next launch begins before the work that is queued on all, such as zeroing the inboxes."""
        for card in self.cards:
            card.wait_for(other for other in self.cards if other is not card)

    def idle(self) -> bool:
        return all([card.idle() for card in self.cards])  # noqa: C419 - Any of them may have a fault to raise.

    def copy(self, target: Tensor, source: Tensor) -> None:
        """PyTorch would use peer access wherever the driver offers it, even if that failed our test."""
        target.copy_(source.cpu() if self.memory == "host" and source.device != target.device else source)


class Inboxes:
    """Those of kernels/comm/link.cuh, for one build."""

    def __init__(self, link: Link, plan: Plan) -> None:
        size, cards = plan.inbox_bytes, link.cards
        if link.memory == "host":  # One is enough, since it is as far from every card.
            self._tensors = [cards[0].host_memory(size, torch.uint8)]
        else:
            each = 1 if plan.spec.lanes else plan.card_ranks  # Lanes are groups of a card's SMs, and share one.
            self._tensors = [card.peer_memory(size) for card in cards for _ in range(each)]
        self._ranks = plan.ranks

    def zero(self) -> None:
        """Every rank must be idle."""
        for tensor in self._tensors:
            tensor.zero_()

    def argument(self, rank: int) -> arguments.Link:
        addresses = tuple(tensor.data_ptr() for tensor in self._tensors)
        return arguments.Link(addresses[rank * len(addresses) // self._ranks], addresses, len(addresses), rank)


def open_link(cards: Sequence[Runtime], plan: Plan) -> tuple[Link, str | None]:
    """The fastest link that works, and why that is not device memory."""
    if plan.ranks == 1:
        return Link(cards), None
    reason = None
    if plan.tuning.host_link or os.environ.get("MONOKERNEL_LINK") == "host":
        reason = "that was asked for"
    elif not all(card.reach(other) for card in cards for other in cards if other is not card):
        reason = "the cards have no peer access"
    else:
        try:
            return Link(cards, "device", time_exchange(Link(cards), plan)), None
        except LinkError as error:
            reason = f"peer access failed its test ({error})"
    try:
        return Link(cards, "host", time_exchange(Link(cards, "host"), plan)), reason
    except LinkError as error:
        raise BackendError(f"the ranks can't reach each other: {reason}, and through host memory {error}") from None


def time_exchange(link: Link, plan: Plan) -> float:
    """In seconds, on the slowest rank. Raises LinkError if any word is late or wrong."""
    kernels = [card.compile(link_test_program(plan)) for card in link.cards]
    inboxes, results = Inboxes(link, plan), link.cards[0].host_memory(3 * plan.ranks, torch.int64).view(-1, 3)
    tests = [
        arguments.LinkTest(inboxes.argument(rank), own.data_ptr(), int(TEST_SECONDS * 1e9), 1 + TEST_ROUNDS)
        for rank, own in enumerate(results)
    ]
    link.start_together()
    for kernel, own in zip(kernels, arguments.by_card(tests, plan.card_ranks), strict=True):
        kernel(own)
    deadline = time.monotonic() + _HUNG_SECONDS
    while not link.idle():
        if time.monotonic() > deadline:
            raise DeviceLostError("a card hung in the test of the link; check the driver, IOMMU and ACS settings")
        time.sleep(1e-3)
    nanoseconds, late, corrupt = results.T
    if corrupt.any():
        raise LinkError(f"rank {int(corrupt.argmax())} received wrong data")
    if late.any():
        raise LinkError(f"rank {int(late.argmax())} waited {TEST_SECONDS:g} s for data that never came")
    return int(nanoseconds.max()) / TEST_ROUNDS / 1e9
