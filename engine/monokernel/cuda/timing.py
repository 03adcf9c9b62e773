"""Times a few steps of the kernel, by the GPU's clock, to fit it to this card as it loads."""

from itertools import pairwise
from statistics import median

from torch import Tensor

from ..backend import Job
from ..request import Sampling
from .decoder import Decoder
from .sequence import Sequence

STEPS = 6
_USUAL_POSITION = 384


def step_seconds(decoder: Decoder, cache: Tensor, vocab: int, position: int, nodes: int) -> float:
    """The time of a step of this many nodes. Known tokens stand in for drafts that are right.

    They differ, so that they wake different experts.
    """
    job = Job([0] * position + [index % vocab for index in range(STEPS * nodes)], 1, Sampling(), vocab)
    records = decoder.run([Sequence(job, cache, position, vocab)], nodes)
    return median(later.seconds_since(earlier) for earlier, later in pairwise(records[::nodes]))


def settle_mail(decoder: Decoder, cache: Tensor, vocab: int) -> None:
    """Leaves the mailboxes at the fastest of their places. Overwrites parts of `cache`.

    Addresses are hashed to slices of L2, some of which are further away or busier than others.
    """
    position = min(_USUAL_POSITION, cache.shape[-2] - STEPS)
    if decoder.mail_places == 1 or position < 0:
        return

    def seconds(place: int) -> float:
        decoder.move_mail(place)
        return step_seconds(decoder, cache, vocab, position, 1)

    decoder.move_mail(min(range(decoder.mail_places), key=seconds))
