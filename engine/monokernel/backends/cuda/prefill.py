"""Fills the KV cache for a prompt, with PyTorch: a chunk at a time, a layer at a time, and on every rank in step.

A short prompt would wait on the host between its layers, so on one rank, from position 0, it has one graph for all.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ...options import Progress
from ...reference.cache import LayerCache, by_layer, copy_prefix, layer_caches, stacked_positions, stacked_states
from ...reference.lanes import Crossing
from .collectives import all_reduce, cross_lanes, gather
from .graphs import Pacer, Recorder, Work
from .pointwise import FusedStages
from .prefill_stages import PrefillStages, Stages, output_sets
from .ranks import Ranks

_SIZES = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)  # A chunk of the prompt is padded to one of these.
# Takes a chunk's first position, and its hidden states [token, tap, hidden].
TapReader = Callable[[int, Tensor], None]
# By a number of tokens, space for each rank's recurrent state that has passed just those.
Snapshots = Mapping[int, Sequence[Tensor]]


class Stop(Protocol):
    """Such as an Event. It is asked before each layer."""

    def is_set(self) -> bool: ...


class Prefill:
    def __init__(self, ranks: Ranks, progress: Progress, taps: Sequence[int] = ()) -> None:
        """`taps` are the layers whose outputs a drafter reads."""
        torch.cuda.empty_cache()  # As in PackedModel.
        self._plan, self._link, self.taps = ranks.plan, ranks.link, tuple(taps)
        rope, hidden = ranks.first.rope, ranks.plan.spec.hidden
        sizes = [size for before, size in zip((0, *_SIZES), _SIZES, strict=False) if before < len(rope)]
        self.chunk_tokens = most = sizes[-1]
        self._size = self._next_layer = 0  # Of the chunk that is in the buffers.
        self._crossings: list[Crossing] = []  # With lanes, its attention's and its MLP's.
        self._tapped = torch.zeros(most, len(taps), hidden, device=rope.device)
        self._pacer = Pacer() if rope.is_cuda else None
        self._ranks: list[PrefillStages] = []
        self._stages: dict[int, list[Stages]] = {size: [] for size in sizes}  # Of each rank.
        fused = ranks.plan.tuning.fused_prefill and ranks.plan.ranks == 1 and hidden % 4 == 0
        for index, rank in enumerate(ranks):
            with rank.runtime.active():
                self._ranks.append(own := (FusedStages if fused else PrefillStages)(rank, most))
                record: Callable[[Work], Work] = Recorder() if rope.is_cuda else lambda work: work
                # Largest first, so that the others fit in its memory.
                for done, size in enumerate(reversed(sizes), 1 + index * len(sizes)):
                    self._stages[size].append(own.work(size, record))
                    progress("Preparing prefill", done, ranks.plan.ranks * len(sizes))
        short = [size for size in sizes if size <= self._plan.tuning.whole_graph_tokens]
        # A graph's addresses are fixed, so it fills a cache of its own, which is then copied.
        self._own_caches = ranks.empty_caches(max(short)) if short else []
        self._wholes = {size: record(partial(self._whole, size)) for size in reversed(short)}

    @torch.inference_mode()  # The host, not the GPU, sets the time of a short prompt.
    def run(
        self,
        tokens: Sequence[int] | Tensor,
        caches: Sequence[Tensor],
        start: int,
        stop: Stop,
        read_taps: TapReader | None = None,
        snapshots: Snapshots | None = None,
        long_rope: bool = False,
        resume: bool = False,
    ) -> int:
        """Adds `tokens` to each rank's cache, at positions from `start`. Returns how many: all, unless stopped.

        To `resume` is to go on at the layer where the last call stopped, with the tokens that it did not add.
        """
        ids = torch.as_tensor(tokens, device=caches[0].device)
        for done in range(0, len(tokens), self.chunk_tokens):
            chunk = ids[done : done + self.chunk_tokens]
            if done or not resume:
                self._begin(chunk, start + done, long_rope)
            if not self._run_chunk(len(chunk), caches, start + done, stop, snapshots or {}):
                return done
            if read_taps:
                read_taps(start + done, self._tapped[: len(chunk)])
        return len(tokens)

    @torch.inference_mode()
    def outputs(self, tokens: Sequence[int], caches: Sequence[Tensor]) -> Tensor:
        """Each rank's last residual, [token, rank, hidden], for a few tokens from position 0."""
        device, count = caches[0].device, len(tokens)
        self._begin(torch.tensor(tokens, device=device), 0)
        for index, own in enumerate(self._by_layer(caches)):
            self._layer(index, own, 0, count, self._stages[self._size], {}, whole=True)
        return gather(self._link, [rank.residual[:count] for rank in self._ranks], device).transpose(0, 1)

    def _begin(self, ids: Tensor, start: int, long_rope: bool = False) -> None:
        self._ranks[0].begin(ids, start, long_rope)
        for rank in self._ranks[1:]:
            rank.begin(gather(self._link, [ids], rank.residual.device)[0], start, long_rope)
        if lanes := self._plan.spec.lanes:
            self._crossings = [Crossing(lanes), Crossing(lanes)]
        self._size, self._next_layer = min(size for size in self._stages if size >= len(ids)), 0

    def _run_chunk(self, count: int, caches: Sequence[Tensor], start: int, stop: Stop, snapshots: Snapshots) -> bool:
        spec, size = self._plan.spec, self._size
        if start == 0 and size in self._wholes:
            if stop.is_set():
                return False
            self._ranks[0].residual[count:size] = 0  # Attention weighs later positions by 0, which hides no NaN.
            self._wholes[size]()
            copy_prefix(spec, self._own_caches[0], caches[0], count)
            return True
        parts = {
            end: [
                by_layer(spec, stacked_positions(spec, cache), stacked_states(spec, state))
                for cache, state in zip(caches, states, strict=True)
            ]
            for end, states in snapshots.items()
            if start < end <= start + count
        }
        for index, own in enumerate(self._by_layer(caches)[self._next_layer :], self._next_layer):
            if stop.is_set():
                self._next_layer = index
                return False
            self._layer(index, own, start, count, self._stages[size], parts)
            if self._pacer:
                self._pacer.mark()
        return True

    def _by_layer(self, caches: Sequence[Tensor]) -> list[tuple[LayerCache, ...]]:
        return list(zip(*(layer_caches(self._plan.spec, cache) for cache in caches), strict=True))

    def _whole(self, size: int) -> None:
        for index, own in enumerate(self._by_layer(self._own_caches)):
            self._layer(index, own, 0, size, [self._ranks[0].work(size)], {})

    def _layer(
        self,
        index: int,
        caches: Sequence[LayerCache],
        start: int,
        count: int,
        stages: Sequence[Stages],
        snapshots: Mapping[int, Sequence[Sequence[LayerCache]]],
        whole: bool = False,
    ) -> None:
        kind = self._plan.schedule[index]
        is_read = whole or index + 1 < len(self._plan.schedule) or index in self.taps  # This layer's output.
        for at, rank in enumerate(self._ranks):
            own = {end: each[at][index] for end, each in snapshots.items()}
            rank.mix(index, stages[at][kind][0], caches[at], start, count, own, is_read)
        if not is_read:
            return
        for stage in range(1, len(stages[0][kind])):
            if stage > 1:
                self._exchange(index, count, after_ffn=stage == 3)
            for of_rank in stages:
                of_rank[kind][stage]()
        for tap in (tap for tap, tapped in enumerate(self.taps) if tapped == index):
            self._tapped[:count, tap] = self._ranks[0].residual[:count]

    def _exchange(self, index: int, count: int, after_ffn: bool) -> None:
        sets = output_sets(self._plan.spec.layers[index]) if after_ffn else 1
        partials = [rank.partials[:count, :sets] for rank in self._ranks]
        if self._crossings:
            cross_lanes(self._link, self._crossings[after_ffn], partials)
        else:
            all_reduce(self._link, partials)
