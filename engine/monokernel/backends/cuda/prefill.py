"""Fills the KV cache for a prompt, with PyTorch.

Every layer of a kind is unpacked into the same buffers, so two CUDA graphs serve them all: one for the work before
attention and one for the work after it. Attention itself stays outside, free to start at any position.
A short prompt would still wait on the host for that, so from position 0 it has one graph for all layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from threading import Event

import torch
from torch import Tensor

from ...model.spec import LayerSpec
from ...options import Progress
from ...reference.model import add_attention, add_mlp, attend, before_attention, cache_shape
from ...weights.base import Layer
from .experts import PackedExperts
from .packing import PackedModel
from .runtime import Runtime

_SIZES = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)  # A chunk of the prompt is padded to one of these.
_Work = Callable[[], None]
_Halves = Sequence[tuple[_Work, _Work]]  # By kind.
# Takes a chunk's first position, and its hidden states [token, tap, hidden].
TapReader = Callable[[int, Tensor], None]


class Prefill:
    def __init__(
        self, model: PackedModel, rope: Tensor, runtime: Runtime, progress: Progress, taps: Sequence[int] = ()
    ) -> None:
        """`taps` are the layers whose outputs a drafter reads."""
        spec, mixer, device = model.plan.spec, model.plan.spec.attention, rope.device
        self._model, self._rope, self.taps = model, rope, tuple(taps)
        sizes = [size for before, size in zip((0, *_SIZES), _SIZES, strict=False) if before < len(rope)]
        most = sizes[-1]
        self._residual = torch.zeros(most, spec.hidden, device=device)
        self._tapped = torch.zeros(most, len(taps), spec.hidden, device=device)
        self._angles = rope.new_zeros(most, *rope.shape[1:])
        self._heads = model.embedding.new_zeros(mixer.heads + 2 * mixer.kv_heads, most, mixer.head_dim)
        self._attended = model.embedding.new_zeros(most, mixer.heads, mixer.head_dim)
        self.experts = PackedExperts(model, most, runtime) if spec.experts else None
        self._pacer = _Pacer() if rope.is_cuda else None
        self._halves: dict[int, _Halves] = {}
        record = _Recorder() if rope.is_cuda else lambda work: work
        if self.experts:  # Recording runs the work, which reads this layer's experts.
            model.unpack(next(index for index, layer in enumerate(spec.layers) if layer.experts))
        for size in reversed(sizes):  # Largest first, so that the others fit in its memory.
            self._halves[size] = [(record(before), record(after)) for before, after in self._work(size)]
            progress("Preparing prefill", len(self._halves), len(sizes))
        short = [size for size in sizes if size <= model.plan.tuning.whole_graph_tokens]
        # A graph's addresses are fixed, so it fills a cache of its own, which is then copied.
        self._own_cache = self._heads.new_zeros(cache_shape(spec, max(short, default=0)))
        self._wholes = {size: record(partial(self._whole, size)) for size in reversed(short)}

    @torch.inference_mode()  # The host, not the GPU, sets the time of a short prompt.
    def run(
        self, tokens: Sequence[int], cache: Tensor, start: int, cancelled: Event, read_taps: TapReader | None = None
    ) -> int:
        """Adds `tokens` at positions from `start`. Returns how many were added: all, unless cancelled."""
        most = len(self._residual)
        ids = torch.tensor(tokens, device=cache.device)
        for done in range(0, len(tokens), most):
            if not self._run_chunk(chunk := ids[done : done + most], cache, start + done, cancelled):
                return done
            if read_taps:
                read_taps(start + done, self._tapped[: len(chunk)])
        return len(tokens)

    @torch.inference_mode()
    def outputs(self, tokens: Sequence[int], cache: Tensor) -> Tensor:
        """The last layer's residual for a few tokens from position 0."""
        size = self._begin(torch.tensor(tokens, device=cache.device), 0)
        for index in range(len(cache)):
            self._layer(index, cache, 0, len(tokens), self._halves[size], whole=True)
        return self._residual[: len(tokens)].clone()

    def _begin(self, ids: Tensor, start: int) -> int:
        """Returns the size that the chunk is padded to."""
        count = len(ids)
        self._residual[:count] = self._model.embedding[ids, : self._model.plan.spec.hidden]
        self._angles[:count] = self._rope[start : start + count]
        if self.experts:
            self.experts.expect(count)
        return min(size for size in self._halves if size >= count)

    def _run_chunk(self, ids: Tensor, cache: Tensor, start: int, cancelled: Event) -> bool:
        count, size = len(ids), self._begin(ids, start)
        if start == 0 and size in self._wholes and not cancelled.is_set():
            self._residual[count:size] = 0  # Attention weighs later positions by 0, which would not hide a NaN.
            self._wholes[size]()
            cache[..., :count, :] = self._own_cache[..., :count, :]
            return True
        for index in range(len(cache)):
            if cancelled.is_set():
                return False
            self._layer(index, cache, start, count, self._halves[size])
            if self._pacer:
                self._pacer.mark()
        return True

    def _whole(self, size: int) -> None:
        for index in range(len(self._own_cache)):
            self._layer(index, self._own_cache, 0, size, self._work(size))

    def _layer(self, index: int, cache: Tensor, start: int, count: int, halves: _Halves, whole: bool = False) -> None:
        plan = self._model.plan
        mixer, (before, after) = plan.spec.layers[index].attention, halves[plan.schedule[index]]
        queries, new = (
            self._heads[: mixer.heads, :count],
            torch.unflatten(self._heads[mixer.heads :, :count], 0, (2, -1)),
        )
        layer = self._model.unpack(index)
        before()
        if index == len(cache) - 1 and not whole and index not in self.taps:  # Nothing reads this layer's output.
            cache[index, :, :, start : start + count] = new
            return
        self._attended[:count] = attend(queries, new, cache[index], start, mixer.window, layer.sinks)
        after()
        for tap in (tap for tap, tapped in enumerate(self.taps) if tapped == index):
            self._tapped[:count, tap] = self._residual[:count]

    def _work(self, size: int) -> _Halves:
        kinds = zip(self._model.plan.spec.kinds, (unpacked.layer for unpacked in self._model.unpacked), strict=True)
        return [(partial(self._before, *kind, size), partial(self._after, *kind, size)) for kind in kinds]

    def _before(self, spec: LayerSpec, layer: Layer, size: int) -> None:
        queries, new = before_attention(spec, layer, self._residual[:size], self._angles[:size])
        self._heads[: spec.attention.heads, :size] = queries
        self._heads[spec.attention.heads :, :size] = new.flatten(0, 1)

    def _after(self, spec: LayerSpec, layer: Layer, size: int) -> None:
        residual = add_attention(spec, layer, self._residual[:size], self._attended[:size])
        self._residual[:size] = add_mlp(spec, layer, residual, self.experts.mix if self.experts else None)


class _Recorder:
    """Turns work into CUDA graphs that share one pool of memory."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]

    def __call__(self, work: _Work) -> _Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # Libraries set themselves up on first use, which a graph can't record.
            torch.cuda.empty_cache()  # Or its memory would stay reserved beside the graph's.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return graph.replay


class _Pacer:
    """Keeps the host at most two layers ahead of the GPU, so that a cancel finds little work queued."""

    def __init__(self) -> None:
        self._events = [torch.cuda.Event(), torch.cuda.Event()]  # type: ignore[no-untyped-call]

    def mark(self) -> None:
        self._events.reverse()
        self._events[0].record()
        self._events[1].synchronize()
