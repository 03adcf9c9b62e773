"""A model on its cards. Under tensor parallelism each rank holds a share of it; otherwise there is one rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...options import Progress
from ...reference.cache import cache_shape
from ...weights.base import Weights
from ...weights.sharded import shard_weights
from .link import open_link
from .packing import PackedModel
from .plan import Plan
from .rope import RopeLayout
from .runtime import Runtime


@dataclass(frozen=True)
class Rank:
    runtime: Runtime
    model: PackedModel
    rope: Tensor


class Ranks:
    def __init__(
        self, weights: Weights, plan: Plan, cards: Sequence[Runtime], context: int, progress: Progress
    ) -> None:
        self.plan, self.context = plan, context
        self.notes: list[str] = []
        self.link, reason = open_link(cards, plan)  # First, so that a bad link is found before the weights are read.
        if reason:
            self.notes.append(f"The ranks exchange through pinned host memory, which is slower: {reason}.")
        self._ranks: list[Rank] = []
        for rank in range(plan.ranks):
            runtime = cards[rank // plan.card_ranks]
            # Where copies between cards can't be trusted, each card reads the weights for itself.
            own = shard_weights(weights, rank, plan.ranks, cards[0].device if self.link.memory == "device" else None)
            with runtime.active():
                model = PackedModel(own, plan, runtime, partial(_share, progress, rank, plan.ranks), rank)
            if rank % plan.card_ranks:
                model.embedding, rope = self._ranks[-1].model.embedding, self._ranks[-1].rope
            else:
                rope = RopeLayout(plan.spec).table(context, runtime.device)
            self._ranks.append(Rank(runtime, model, rope))
        self.first = self._ranks[0]

    def __iter__(self) -> Iterator[Rank]:
        return iter(self._ranks)

    @property
    def devices(self) -> list[torch.device]:
        return [rank.runtime.device for rank in self]

    def empty_caches(self, context: int) -> list[Tensor]:
        """One for each rank, outside the pool."""
        return [rank.model.embedding.new_zeros(cache_shape(self.plan.spec, context)) for rank in self]


def _share(progress: Progress, rank: int, ranks: int, stage: str, done: int, total: int) -> None:
    progress(stage, rank * total + done, ranks * total)
