"""How many cards the kernel runs a model on, in how many ranks, and the memory that each card then needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

from ..errors import RequestError
from ..options import GPU_COUNTS
from .memory import cache_bytes, kernel_bytes, prefill_bytes, working_bytes
from .sharding import rank_counts, shard
from .spec import ModelSpec


@dataclass(frozen=True)
class Placement:
    """As the user asked for it. The ranks are spread evenly over the cards."""

    gpus: int = 1
    ranks: int | None = None  # None is one for each card, or for each of a model's lanes.

    def __post_init__(self) -> None:
        for name, count in (("gpus", self.gpus), ("ranks", 1 if self.ranks is None else self.ranks)):
            if type(count) is not int or count not in GPU_COUNTS:
                raise RequestError(f"{name} is {count!r}; use one of {', '.join(map(str, GPU_COUNTS))}", name)
        if self.ranks is not None and self.ranks < self.gpus:
            raise RequestError(f"ranks is {self.ranks}, but each of the {self.gpus} GPUs needs one", "ranks")

    @property
    def flag(self) -> str | None:
        """The option by which it asks for more than one rank, and so for the kernel."""
        if self.gpus > 1:
            return f"--gpus {self.gpus}"
        return f"--ranks {self.ranks}" if (self.ranks or 1) > 1 else None

    def ranks_for(self, spec: ModelSpec) -> int:
        return self.ranks or (spec.lanes.count if spec.lanes else self.gpus)

    def rank_spec(self, spec: ModelSpec) -> ModelSpec:
        """Raises RequestError where the model can't be split so."""
        if spec.lanes and (self.ranks_for(spec) != spec.lanes.count or spec.lanes.count % self.gpus):
            asked, count = "ranks" if self.ranks else "gpus", spec.lanes.count
            fix = "leave it out" if self.ranks else f"use a divisor of {count}"
            problem = f"{asked} is {self.ranks or self.gpus}, but each of this model's {count} lanes is a rank"
            raise RequestError(f"{problem}; {fix}", asked)
        return shard(spec, self.ranks_for(spec))

    def card_bytes(self, spec: ModelSpec, context: int) -> int:
        """The least on each card in which the kernel serves one request."""
        ranks = self.ranks_for(spec)
        own = replace(self.rank_spec(spec), vocab=ceil(spec.vocab / ranks))  # Its rows of the LM head.
        # A card's ranks share one whole embedding, RoPE's tables and the libraries' workspaces.
        embedding, shared_work = 2 * own.vocab * spec.hidden, prefill_bytes(0, routed=spec.experts is not None)
        another = own.weight_bytes - embedding + cache_bytes(own, context) + working_bytes(own) - shared_work
        first = kernel_bytes(own, context) - embedding + 2 * spec.vocab * spec.hidden
        return first + (ranks // self.gpus - 1) * another


ONE_CARD = Placement()


def gpu_counts(spec: ModelSpec) -> list[int]:
    """The values of `--gpus` that a model takes."""
    counts = rank_counts(spec)
    return [gpus for gpus in GPU_COUNTS if any(ranks % gpus == 0 for ranks in counts)] if spec.lanes else counts


def cards_needed(
    spec: ModelSpec, context: int, room: int, runs: Callable[[Placement], bool] = lambda placement: True
) -> int | None:
    """The fewest cards with `room` bytes each that hold it, of the placements that the kernel `runs`."""
    placements = map(Placement, gpu_counts(spec))
    return next((each.gpus for each in placements if each.card_bytes(spec, context) <= room and runs(each)), None)
