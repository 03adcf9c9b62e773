"""Fills the KV cache for a prompt, with PyTorch.

Every layer of a kind is unpacked into the same buffers, so two CUDA graphs serve them all: one for the work before
the mixer's core and one for the work after it. The core stays outside, free to start at any position.
A short prompt would still wait on the host for that, so from position 0 it has one graph for all layers.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from ...model.mixers import DeltaNet
from ...model.spec import Attention, LayerSpec
from ...options import Progress
from ...reference.cache import (
    LayerCache,
    State,
    by_layer,
    copy_prefix,
    layer_caches,
    stacked_positions,
    stacked_states,
    write_positions,
)
from ...reference.delta_net import gate_reads
from ...reference.model import (
    add_attention,
    add_mlp,
    attend,
    before_attention,
    cache_shape,
    embed,
    mix_positions,
    project,
)
from .delta_net import DeltaRule
from .experts import PackedExperts
from .packing import PackedModel, Unpacked
from .rope import RopeLayout
from .runtime import Runtime

_SIZES = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)  # A chunk of the prompt is padded to one of these.
_Work = Callable[[], None]
_Halves = Sequence[tuple[_Work, _Work]]  # By kind.
# Takes a chunk's first position, and its hidden states [token, tap, hidden].
TapReader = Callable[[int, Tensor], None]
Snapshots = Mapping[int, Tensor]  # By a number of tokens, space for the recurrent state that has passed just those.


class Stop(Protocol):
    """Such as an Event. It is asked before each layer."""

    def is_set(self) -> bool: ...


class Prefill:
    def __init__(
        self, model: PackedModel, rope: Tensor, runtime: Runtime, progress: Progress, taps: Sequence[int] = ()
    ) -> None:
        """`taps` are the layers whose outputs a drafter reads."""
        spec, device = model.plan.spec, rope.device
        self._model, self._rope, self._ropes, self.taps = model, rope, RopeLayout(spec), tuple(taps)
        sizes = [size for before, size in zip((0, *_SIZES), _SIZES, strict=False) if before < len(rope)]
        self.chunk_tokens = most = sizes[-1]
        self._size = self._next_layer = 0  # Of the chunk that is in the buffers.
        self._residual = torch.zeros(most, spec.hidden, device=device)
        self._tapped = torch.zeros(most, len(taps), spec.hidden, device=device)
        self._angles = rope.new_zeros(most, self._ropes.pairs, 2)
        # By kind, what the core reads and what it makes.
        self._inputs = [model.embedding.new_zeros(_input_shape(kind, spec.hidden, most)) for kind in spec.kinds]
        self._mixed = [
            (self._residual if kind.spec.mixer.state_values else model.embedding).new_zeros(
                most, kind.stream["out"].columns
            )
            for kind in model.plan.kinds
        ]
        self._delta_rule = DeltaRule(model.plan, runtime) if spec.state_values else None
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
        self._own_cache = model.embedding.new_zeros(cache_shape(spec, max(short)) if short else 0)
        self._wholes = {size: record(partial(self._whole, size)) for size in reversed(short)}

    @torch.inference_mode()  # The host, not the GPU, sets the time of a short prompt.
    def run(
        self,
        tokens: Sequence[int] | Tensor,
        cache: Tensor,
        start: int,
        stop: Stop,
        read_taps: TapReader | None = None,
        snapshots: Snapshots | None = None,
        long_rope: bool = False,
        resume: bool = False,
    ) -> int:
        """Adds `tokens` at positions from `start`. Returns how many were added: all, unless stopped.

        To `resume` is to go on at the layer where the last call stopped, with the tokens that it did not add.
        """
        ids = torch.as_tensor(tokens, device=cache.device)
        for done in range(0, len(tokens), self.chunk_tokens):
            chunk = ids[done : done + self.chunk_tokens]
            if done or not resume:
                self._size, self._next_layer = self._begin(chunk, start + done, long_rope), 0
            if not self._run_chunk(len(chunk), self._size, cache, start + done, stop, snapshots or {}):
                return done
            if read_taps:
                read_taps(start + done, self._tapped[: len(chunk)])
        return len(tokens)

    @torch.inference_mode()
    def outputs(self, tokens: Sequence[int], cache: Tensor) -> Tensor:
        """The last layer's residual for a few tokens from position 0."""
        size = self._begin(torch.tensor(tokens, device=cache.device), 0)
        for index, own in enumerate(layer_caches(self._model.plan.spec, cache)):
            self._layer(index, own, 0, len(tokens), self._halves[size], {}, whole=True)
        return self._residual[: len(tokens)].clone()

    def _begin(self, ids: Tensor, start: int, long_rope: bool = False) -> int:
        """Returns the size that the chunk is padded to."""
        count, spec, pairs = len(ids), self._model.plan.spec, self._ropes.pairs
        self._residual[:count] = embed(spec, self._model.embedding[:, : spec.hidden], ids)
        self._angles[:count] = self._rope[start : start + count, long_rope * pairs : (1 + long_rope) * pairs]
        if self.experts:
            self.experts.expect(count)
        return min(size for size in self._halves if size >= count)

    def _run_chunk(self, count: int, size: int, cache: Tensor, start: int, stop: Stop, snapshots: Snapshots) -> bool:
        if start == 0 and size in self._wholes:
            if stop.is_set():
                return False
            self._residual[count:size] = 0  # Attention weighs later positions by 0, which would not hide a NaN.
            self._wholes[size]()
            copy_prefix(self._model.plan.spec, self._own_cache, cache, count)
            return True
        spec = self._model.plan.spec
        parts = {
            end: by_layer(spec, stacked_positions(spec, cache), stacked_states(spec, state))
            for end, state in snapshots.items()
            if start < end <= start + count
        }
        for index, own in enumerate(layer_caches(spec, cache)[self._next_layer :], self._next_layer):
            if stop.is_set():
                self._next_layer = index
                return False
            self._layer(index, own, start, count, self._halves[size], {end: each[index] for end, each in parts.items()})
            if self._pacer:
                self._pacer.mark()
        return True

    def _whole(self, size: int) -> None:
        for index, own in enumerate(layer_caches(self._model.plan.spec, self._own_cache)):
            self._layer(index, own, 0, size, self._work(size), {})

    def _layer(
        self,
        index: int,
        cache: LayerCache,
        start: int,
        count: int,
        halves: _Halves,
        snapshots: Mapping[int, LayerCache],
        whole: bool = False,
    ) -> None:
        plan = self._model.plan
        spec, kind = plan.spec.layers[index], plan.schedule[index]
        (before, after), inputs, mixed = halves[kind], self._inputs[kind], self._mixed[kind]
        is_read = whole or index + 1 < len(plan.schedule) or index in self.taps  # This layer's output.
        layer = self._model.unpack(index)
        before()
        if _graphs_heads(spec):
            assert isinstance(cache, Tensor)
            mixer = spec.attention
            queries, new = inputs[: mixer.heads, :count], torch.unflatten(inputs[mixer.heads :, :count], 0, (2, -1))
            if not is_read:
                write_positions(cache, start, new)
                return
            attended = attend(queries, new, cache, start, mixer.window, layer.sinks, mixer.scale)
            mixed[:count].view(attended.shape).copy_(attended)
        elif isinstance(cache, State):
            assert self._delta_rule
            for first, end in pairwise(sorted({0, *(end - start for end in snapshots), count})):
                self._delta_rule.run(self._model.unpacked[kind].vectors, inputs[first:end], cache, mixed[first:end])
                for copy, part in zip(snapshots.get(start + end, ()), cache, strict=False):
                    copy.copy_(part)
        else:
            mixed[:count] = mix_positions(spec, layer, inputs[:count], self._angles_of(spec, count), cache, start)
        if is_read:
            after()
        for tap in (tap for tap, tapped in enumerate(self.taps) if tapped == index):
            self._tapped[:count, tap] = self._residual[:count]

    def _angles_of(self, spec: LayerSpec, count: int) -> Tensor:
        assert spec.rope
        return self._angles[:count, self._ropes.columns(spec.rope)]

    def _work(self, size: int) -> _Halves:
        kinds = zip(self._model.plan.spec.kinds, self._model.unpacked, self._inputs, self._mixed, strict=True)
        return [
            (
                partial(self._before, spec, unpacked, inputs, size),
                partial(self._after, spec, unpacked, inputs, mixed, size),
            )
            for spec, unpacked, inputs, mixed in kinds
        ]

    def _before(self, spec: LayerSpec, unpacked: Unpacked, inputs: Tensor, size: int) -> None:
        if not _graphs_heads(spec):
            inputs[:size] = project(spec, unpacked.layer, self._residual[:size])
            return
        queries, new = before_attention(spec, unpacked.layer, self._residual[:size], self._angles_of(spec, size))
        inputs[: len(queries), :size] = queries
        inputs[len(queries) :, :size] = new.flatten(0, 1)

    def _after(self, spec: LayerSpec, unpacked: Unpacked, inputs: Tensor, mixed: Tensor, size: int) -> None:
        mixed = mixed[:size]
        if isinstance(spec.mixer, DeltaNet):
            mixed = gate_reads(spec.mixer, unpacked.layer, spec.rms_eps, inputs[:size], mixed)
        residual = add_attention(spec, unpacked.layer, self._residual[:size], mixed)
        mix = partial(self.experts.mix, unpacked) if self.experts else None
        self._residual[:size] = add_mlp(spec, unpacked.layer, residual, mix)


def _graphs_heads(spec: LayerSpec) -> bool:
    """Whether the first graph goes on to make the heads. Otherwise it ends with the rows of "qkv"."""
    return isinstance(spec.mixer, Attention) and not spec.mixer.gated


def _input_shape(spec: LayerSpec, hidden: int, tokens: int) -> tuple[int, ...]:
    if _graphs_heads(spec):
        return spec.attention.heads + 2 * spec.attention.kv_heads, tokens, spec.attention.head_dim
    return tokens, spec.mixer.matrices(hidden)["qkv"][0]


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
