"""Times a few steps of the kernel, by the GPU's clock, to fit it to this card as it loads."""

from itertools import pairwise
from statistics import median

from torch import Tensor

from ...reference.cache import context_of
from ...request import Sampling
from ..base import Job
from .decoder import Decoder
from .sequence import Sequence

STEPS = 6
MAILBOX_CONTEXT = 384 + STEPS  # A usual position, to time them at.
_MAILBOX_STRIDE = (1 << 21) + 5 * 4096 + 128  # Another page, and another part of it.


def step_seconds(decoder: Decoder, caches: list[Tensor], vocab: int, position: int, nodes: int) -> float:
    """The time of a step of this many nodes. Known tokens stand in for drafts that are right.

    They differ, so that they choose different experts.
    """
    job = Job([0] * position + [index % vocab for index in range(STEPS * nodes)], 1, Sampling(), vocab)
    records = decoder.run([Sequence(job, caches, position, vocab)], nodes)
    return median(later.seconds_since(earlier) for earlier, later in pairwise(records[::nodes]))


def place_mailboxes(decoder: Decoder, caches: list[Tensor], vocab: int, places: int) -> None:
    """Leaves the first rank's mailboxes at the fastest of this many places. Overwrites parts of `caches`.

    Addresses are hashed to slices of L2, some of which are further away or busier than others.
    """
    position = context_of(decoder.plan.spec, caches[0]) - STEPS
    if position < 0:
        return

    def seconds(mailboxes: Tensor) -> float:
        decoder.mailboxes[0] = mailboxes
        return step_seconds(decoder, caches, vocab, position, 1)

    size = len(decoder.mailboxes[0])
    places_in_a_row = decoder.mailboxes[0].new_zeros(size + (places - 1) * _MAILBOX_STRIDE)
    decoder.mailboxes[0] = min(places_in_a_row.unfold(0, size, _MAILBOX_STRIDE), key=seconds)
