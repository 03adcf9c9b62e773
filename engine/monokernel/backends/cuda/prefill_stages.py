"""One rank's buffers and work for prefill.

Every layer of a kind is unpacked into the same buffers, so a few CUDA graphs serve them all: one for the work before
the mixer's core and one for the work after it, which with several ranks is cut at each all-reduce. The core stays
outside, free to start at any position.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ...model.mixers import DeltaNet
from ...model.spec import Attention, LayerSpec
from ...reference.cache import LayerCache, State, write_positions
from ...reference.delta_net import gate_reads
from ...reference.model import (
    attend,
    attention_output,
    before_attention,
    embed,
    join_attention,
    join_mlp,
    mix_positions,
    mlp_outputs,
    project,
)
from ...weights.base import Layer
from .delta_net import DeltaRule
from .experts import PackedExperts
from .graphs import Work
from .ranks import Rank
from .rope import RopeLayout

Stages = Sequence[Sequence[Work]]  # By kind. The first comes before the core.


class PrefillStages:
    def __init__(self, rank: Rank, most: int) -> None:
        """For chunks of up to `most` tokens."""
        self._model, self._rope = model, rope = rank.model, rank.rope
        plan, spec = model.plan, model.plan.spec
        self._ropes = RopeLayout(spec)
        self.residual = torch.zeros(most, spec.hidden, device=rope.device)
        # A stage's outputs, which an all-reduce replaces. Experts that are apart have a second set.
        self.partials = model.embedding.new_zeros(most * (plan.ranks > 1), output_sets(*spec.kinds), spec.hidden)
        self._angles = rope.new_zeros(most, self._ropes.pairs, 2)
        # By kind, what the core reads and what it makes.
        self._inputs = [model.embedding.new_zeros(_input_shape(kind, spec.hidden, most)) for kind in spec.kinds]
        self._mixed = [
            (self.residual if kind.spec.mixer.state_values else model.embedding).new_zeros(
                most, kind.stream["out"].columns
            )
            for kind in plan.kinds
        ]
        self._delta_rule = DeltaRule(plan, rank.runtime) if spec.state_values else None
        self.experts = PackedExperts(model, most, rank.runtime) if spec.experts else None
        if self.experts:  # Recording runs the work, which reads this layer's experts.
            model.unpack(next(index for index, layer in enumerate(spec.layers) if layer.experts))

    def work(self, size: int, record: Callable[[Work], Work] = lambda work: work) -> Stages:
        """For a chunk that is padded to `size`."""
        plan = self._model.plan
        after = (self._after,) if plan.ranks == 1 else (self._mixer_output, self._ffn_outputs, self._join_ffn)
        kinds = range(len(plan.kinds))
        return [[record(partial(stage, kind, size)) for stage in (self._before, *after)] for kind in kinds]

    def begin(self, ids: Tensor, start: int, long_rope: bool) -> None:
        count, spec, pairs = len(ids), self._model.plan.spec, self._ropes.pairs
        self.residual[:count] = embed(spec, self._model.embedding[:, : spec.hidden], ids)
        self._angles[:count] = self._rope[start : start + count, long_rope * pairs : (1 + long_rope) * pairs]
        if self.experts:
            self.experts.expect(count)

    def mix(
        self,
        index: int,
        before: Work,
        cache: LayerCache,
        start: int,
        count: int,
        snapshots: Mapping[int, LayerCache],
        is_read: bool,
    ) -> None:
        """A layer up to the end of its core. Unless its output `is_read`, it may only fill the cache."""
        plan = self._model.plan
        spec, kind = plan.spec.layers[index], plan.schedule[index]
        inputs, mixed, layer = self._inputs[kind], self._mixed[kind], self._model.unpack(index)
        before()
        if graphs_heads(spec):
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

    def _angles_of(self, spec: LayerSpec, count: int) -> Tensor:
        assert spec.rope
        return self._angles[:count, self._ropes.columns(spec.rope)]

    def _kind(self, kind: int) -> tuple[LayerSpec, Layer]:
        return self._model.plan.spec.kinds[kind], self._model.unpacked[kind].layer

    def _before(self, kind: int, size: int) -> None:
        (spec, layer), inputs = self._kind(kind), self._inputs[kind]
        if not graphs_heads(spec):
            inputs[:size] = project(spec, layer, self.residual[:size])
            return
        queries, new = before_attention(spec, layer, self.residual[:size], self._angles_of(spec, size))
        inputs[: len(queries), :size] = queries
        inputs[len(queries) :, :size] = new.flatten(0, 1)

    def _after(self, kind: int, size: int) -> None:
        residual = join_attention(*self._kind(kind), self.residual[:size], self._project_out(kind, size))
        self.residual[:size] = join_mlp(*self._kind(kind), residual, self._run_ffn(kind, residual))

    def _mixer_output(self, kind: int, size: int) -> None:
        self.partials[:size, 0] = self._project_out(kind, size)

    def _ffn_outputs(self, kind: int, size: int) -> None:
        self.residual[:size] = join_attention(*self._kind(kind), self.residual[:size], self.partials[:size, 0])
        for index, output in enumerate(self._run_ffn(kind, self.residual[:size])):
            self.partials[:size, index] = output

    def _join_ffn(self, kind: int, size: int) -> None:
        spec, layer = self._kind(kind)
        outputs = self.partials[:size, : output_sets(spec)].unbind(1)
        self.residual[:size] = join_mlp(spec, layer, self.residual[:size], outputs)

    def _project_out(self, kind: int, size: int) -> Tensor:
        (spec, layer), mixed = self._kind(kind), self._mixed[kind][:size]
        if isinstance(spec.mixer, DeltaNet):
            mixed = gate_reads(spec.mixer, layer, spec.rms_eps, self._inputs[kind][:size], mixed)
        return attention_output(layer, mixed)

    def _run_ffn(self, kind: int, residual: Tensor) -> list[Tensor]:
        mix = partial(self.experts.mix, self._model.unpacked[kind]) if self.experts else None
        return mlp_outputs(*self._kind(kind), residual, mix)


def output_sets(*layers: LayerSpec) -> int:
    """The most outputs that any of their FFNs has."""
    return 1 + any(layer.experts and layer.experts.apart for layer in layers)


def graphs_heads(spec: LayerSpec) -> bool:
    """Whether the first graph goes on to make the heads. Otherwise it ends with the rows of "qkv"."""
    return isinstance(spec.mixer, Attention) and not spec.mixer.gated


def _input_shape(spec: LayerSpec, hidden: int, tokens: int) -> tuple[int, ...]:
    if graphs_heads(spec):
        return spec.attention.heads + 2 * spec.attention.kv_heads, tokens, spec.attention.head_dim
    return tokens, spec.mixer.matrices(hidden)["qkv"][0]
