"""Fits the kernel to a model and a GPU. Pure arithmetic: static assertions in the kernel check its byte counts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Any

from ...errors import BackendError
from ...model.drafter import DrafterSpec
from ...model.mixers import LatentAttention
from ...model.sharding import shard
from ...model.spec import GROUP, NEVER_QUANTISED, Format, ModelSpec
from ..ngram.proposer import MAX_STEP_TOKENS
from .arguments import MAX_RANKS
from .layers import FfnKind, LayerKind
from .mixers import AnyMixer
from .probe import Gpu
from .profile import stages_of
from .shapes import Grid, Matrix, halves_of, round_up, tile_k
from .streams import STREAM_ALIGNMENT, Streams
from .support import drafter_obstacle, obstacle
from .tuning import Tuning, tuning_for

_TAG_BYTES = 3  # Of State::tags. A mixer or an FFN that some layers lack takes one.
_LEAST_RING_BYTES = 40 * 1024  # The largest round of a GEMV, and a slot.


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    gpu: Gpu
    changes: Mapping[str, Any] = field(default_factory=dict)  # To the tuning, for tests and experiments.
    traced: bool = False
    ranks: int = 1  # With several, `spec` is one rank's share,
    card_ranks: int = 1  # and this many divide each card's SMs.
    # Neither of these changes the streams, or any bit of the logits.
    step_tokens: int = 1  # The most tokens in a step.
    drafter: DrafterSpec | None = None

    def __post_init__(self) -> None:
        if reason := obstacle(self.spec) or self._grid_obstacle() or self._drafter_obstacle():
            raise BackendError(reason)
        if self.slots * self.slot_bytes < _LEAST_RING_BYTES:
            raise BackendError(
                f"this model needs {self._workspace_bytes + _LEAST_RING_BYTES:,} bytes of shared memory a block; "
                f"{self.gpu.name} has {self.gpu.shared_bytes:,}"
            )

    @cached_property
    def tuning(self) -> Tuning:
        tuning = tuning_for(self.spec, self.gpu, self.drafter is not None, self.card_ranks)
        if self.ranks > 1:  # Prefill's graphs end at each all-reduce.
            tuning = replace(tuning, whole_graph_tokens=0, mailbox_places=1)
        return replace(tuning, **self.changes)

    @property
    def dtype(self) -> str:
        """FP32 checkpoints are rounded to BF16, which has their range."""
        return "float16" if self.spec.dtype == "float16" else "bfloat16"

    @cached_property
    def hidden(self) -> int:
        """Padded with zeros to whole K-tiles."""
        return round_up(self.spec.hidden, tile_k(self.spec.format))

    @cached_property
    def blocks(self) -> int:
        """At most one for each SM, and none without a row of every matrix.

        Each writes its own rows of the residual. Exchanges are faster when those fill whole parts of a cache line,
        and with fewer blocks to wait for, by more than the idle SMs cost.
        """
        spec, multiple = self.spec, self.tuning.row_multiple
        mlps = (mlp for kind in spec.kinds for mlp in (kind.ffn, kind.dense) if mlp)
        narrowest = round_up(min(mlp.intermediate for mlp in mlps), tile_k(spec.format))
        rows = (rows for kind in spec.kinds for rows, _ in kind.mixer.matrices(self.hidden).values())
        most = min(self.gpu.sms // self.card_ranks, narrowest // 2, self.head.rows, *rows)
        return ceil(self.hidden / round_up(ceil(self.hidden / most), multiple)) if multiple else most

    @property
    def threads(self) -> int:
        return 32 * (self.tuning.warps + 1)

    @property
    def tma(self) -> bool:
        """Consumer Blackwell (12.x) takes the path that we can run, Ampere's."""
        return (9, 0) <= self.gpu.capability < (12, 0)

    # The weights.

    @cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        grid = self._grid(self.spec.layer_format, tile_k(self.spec.format), self.spec.fp32_norms)
        return tuple(LayerKind(kind, grid) for kind in self.spec.kinds)

    @cached_property
    def mixers(self) -> tuple[AnyMixer, ...]:
        return tuple(dict.fromkeys(kind.mixer for kind in self.kinds))

    @cached_property
    def ffns(self) -> tuple[FfnKind, ...]:
        return tuple(dict.fromkeys(kind.ffn for kind in self.kinds))

    @cached_property
    def schedule(self) -> tuple[int, ...]:
        """Each layer's place in `kinds`."""
        return tuple(self.spec.kinds.index(layer.kind) for layer in self.spec.layers)

    @property
    def routed_ffn(self) -> FfnKind:
        """In a dense model, the first."""
        return next((ffn for ffn in self.ffns if ffn.routed), self.ffns[0])

    @property
    def head(self) -> Matrix:
        return Matrix(ceil(self.spec.vocab / self.ranks), self.hidden, self.spec.head_format)

    @property
    def vector_values(self) -> int:
        """That each layer has space for."""
        return self.mixer_vector_values + max(halves_of(ffn.vectors) for ffn in self.ffns)

    @property
    def mixer_vector_values(self) -> int:
        """The FFN's follow."""
        return max(halves_of(mixer.vectors) for mixer in self.mixers)

    @property
    def stream_bytes(self) -> int:
        """With the experts."""
        return Streams(self).total_bytes

    @cached_property
    def draft_kind(self) -> LayerKind:
        """The drafter's layer. It is quantised wherever its sizes allow, since it can't change the text."""
        assert self.drafter
        layer = self.drafter.layer
        inputs = (shape[1] for name, shape in layer.mixer.matrices(self.hidden).items() if name not in NEVER_QUANTISED)
        format = None if any(columns % GROUP for columns in inputs) else self.tuning.draft_format
        if layer.experts:
            layer = replace(layer, ffn=replace(layer.experts, format=format))
        return LayerKind(layer, self._grid(format, tile_k(format), fp32_norms=False))

    @property
    def draft_matrices(self) -> dict[str, Matrix]:
        """In the order of its streams. The columns for the embedding and for the state are two matrices."""
        assert self.drafter
        kind, format = self.draft_kind, self.draft_kind.grid.format
        square, head = Matrix(self.hidden, self.hidden, format), Matrix(self.drafter.vocab, self.hidden, format)
        if self.drafter.mtp:
            return {"fc_embedding": square, "fc": square, **kind.stream, "head": head}
        fusion = {f"fc{tap}": square for tap in range(len(self.drafter.taps))}
        return {**fusion, "qkv_embedding": kind.stream["qkv"], **kind.stream, "head": head}

    @property
    def draft_stream_bytes(self) -> int:
        """With any experts."""
        streams = sum(matrix.packed_bytes(self.blocks) for matrix in self.draft_matrices.values())
        return streams + self.draft_kind.ffn.experts_bytes + self._stream_padding

    # Shared memory.

    @property
    def input_columns(self) -> int:
        """Of each token's input to a GEMV, that shared memory holds in a step of several."""
        longest = (max(kind.windowed_columns, kind.ffn.intermediate) for kind in self.kinds)
        windows = (min(columns, self.tuning.window_columns) for columns in longest)
        return round_up(max(*(mixer.whole_columns for mixer in self.mixers), *windows), 64)

    @cached_property
    def whole_columns(self) -> int:
        """The same for one token. A dense MLP's longer vector comes in windows, where it would leave a short ring."""
        kinds = self._all_kinds
        routed = (kind.ffn.active * kind.ffn.intermediate for kind in kinds if kind.ffn.routed)
        whole = max(0, *(kind.mixer.whole_columns for kind in kinds), *routed)
        longest = max(whole, *(kind.windowed_columns for kind in kinds))
        if self.gpu.shared_bytes - 2 * longest >= 1024 * self.tuning.spare_kb:
            return longest
        return min(longest, max(self.tuning.single_window_columns, whole))

    @property
    def input_values(self) -> int:
        return max(self.whole_columns, (self.step_tokens > 1) * self.step_tokens * (self.input_columns + 32))

    @property
    def attention_bytes(self) -> int:
        return max(kind.mixer.scratch_bytes for kind in self._all_kinds)

    @property
    def output_sets(self) -> int:
        """Of kernels/layers/residual.cuh."""
        return max(int(self.ranks > 1), *(ffn.output_norm + 2 * ffn.apart for ffn in self.ffns))

    @property
    def output_norms(self) -> bool:
        return any(ffn.output_norm for ffn in self.ffns)

    @property
    def logit_rows(self) -> int:
        return ceil(max(self.head.rows, self.drafter.vocab if self.drafter else 0) / self.blocks)

    @property
    def slot_bytes(self) -> int:
        """Halved where the ring would be short."""
        ample = self.gpu.shared_bytes - self._workspace_bytes >= 6 * self.tuning.slot_bytes
        return self.tuning.slot_bytes if ample else self.tuning.slot_bytes // 2

    @property
    def slots(self) -> int:
        return min(32, (self.gpu.shared_bytes - self._workspace_bytes) // self.slot_bytes)

    @property
    def slots_in_flight(self) -> int:
        tuning = self.tuning
        kilobytes = min(tuning.in_flight_kb, tuning.multi_in_flight_kb) if self.step_tokens > 1 else tuning.in_flight_kb
        return min(kilobytes * 1024 // self.slot_bytes, self.slots)

    @property
    def shared_bytes(self) -> int:
        return self._workspace_bytes + self.slots * self.slot_bytes

    @property
    def draft_shared_bytes(self) -> int:
        """DraftShared, of kernels/speculate/drafter/smem.cuh, which comes last."""
        if not self.drafter:
            return 0
        fused, qkv, head = (self.draft_matrices[name].max_rows(self.blocks) for name in ("out", "qkv", "head"))
        per_node = 4 * (len(self.drafter.taps) * fused + qkv) + 120
        return round_up(self.step_tokens * per_node + 4 * head + 96, 128)

    # Global memory.

    @property
    def mailbox_bytes(self) -> int:
        drafter = (self.draft_kind.mixer, self.draft_kind.ffn) if self.drafter else ()
        node = sum(part.mailbox_bytes for part in (*self.mixers, *self.ffns, *drafter))
        node += 4 * self.hidden * (7 if drafter else 3) + 16 * round_up(self.blocks, 32) * bool(self.output_sets)
        return self.step_tokens * node + 16 * (self.blocks + MAX_RANKS) * (1 + self.tuning.warps) + 1024

    @property
    def link_stages(self) -> int:
        """The all-reduces that have a mailbox of their own: see kernels/layers/ranks.cuh and lanes.cuh."""
        return 2 * len(self.spec.layers) + 1 if self.spec.lanes else 2 + any(ffn.apart for ffn in self.ffns)

    @property
    def inbox_bytes(self) -> int:
        return 4 * self.link_stages * self.ranks * (self.step_tokens * self.hidden + self.blocks) + 2048

    @property
    def draft_log_bytes(self) -> int:
        return (self.step_tokens > 1) * sum(self.kinds[index].mixer.draft_log_bytes for index in self.schedule)

    @property
    def trace_marks(self) -> int:
        """A step's start, then the end of each stage."""
        return 1 + len(stages_of(self.spec))

    def _grid(self, format: Format | None, tile_k: int, fp32_norms: bool) -> Grid:
        return Grid(self.hidden, tile_k, format, fp32_norms, self.blocks, self.tuning, self.step_tokens)

    @property
    def _all_kinds(self) -> tuple[LayerKind, ...]:
        return (*self.kinds, self.draft_kind) if self.drafter else self.kinds

    @property
    def _stream_padding(self) -> int:
        """For aligning each stream, and for a read past the last short tile."""
        return self.blocks * STREAM_ALIGNMENT + 2048

    @cached_property
    def _workspace_bytes(self) -> int:
        """All of kernels/common/smem.cuh's Shared but the ring, and what follows it."""
        tuning, warps, tokens, routed = self.tuning, self.tuning.warps, self.step_tokens, self.routed_ffn
        stage = max(2 * self.input_values, self.attention_bytes, 2 * self.hidden + 4 * self.logit_rows)
        sums = 8 * warps * max(tuning.batch_rows, tokens * (tuning.multi_batch_rows + 8))
        nodes = tokens * (4 * (1 + self.output_sets) * ceil(self.hidden / self.blocks) + 4 * warps + 56)
        route = 6 * routed.active + 4 * routed.shared_gate + round_up(routed.experts, 32)
        routes = tokens * route + 32 if self.spec.experts else 0
        return round_up(stage + sums + nodes + routes + 20 * warps + 640, 128) + self.draft_shared_bytes

    def _grid_obstacle(self) -> str | None:
        if self.card_ranks > self.gpu.sms:
            return f"{self.gpu.name} has too few SMs for {self.card_ranks} ranks"
        if (count := sum(len(parts) for parts in (self.mixers, self.ffns) if len(parts) > 1)) > _TAG_BYTES:
            return f"the kernel runs up to {_TAG_BYTES} kinds of mixer and MLP that differ by layer, not {count}"
        heads = max(
            (kind.mixer.heads for kind in self.spec.kinds if isinstance(kind.mixer, LatentAttention)), default=0
        )
        if heads > self.blocks:
            return (
                f"latent attention needs a block for each of its {heads} heads, and {self.gpu.name} has {self.blocks}"
            )
        return None

    def _drafter_obstacle(self) -> str | None:
        if not (drafter := self.drafter):
            return None
        if self.spec.lanes:
            return "a model with lanes has no single hidden state for a drafter to read"
        if drafter.hidden != self.spec.hidden:
            return f"the drafter's hidden size, {drafter.hidden}, is not the model's"
        if not drafter.mtp and (reason := drafter_obstacle(drafter.layer)):
            return reason
        if any(matrix.rows // matrix.run < self.blocks for matrix in self.draft_matrices.values()):
            return f"the drafter is too small to share among {self.blocks} blocks"
        return None


def plan_ranks(
    spec: ModelSpec, gpus: Sequence[Gpu], ranks: int | None = None, changes: Mapping[str, Any] | None = None
) -> Plan:
    """The plan of each rank. There is one for each card, or for each of a model's lanes, unless `ranks` says more."""
    count, first = ranks or (spec.lanes.count if spec.lanes else len(gpus)), gpus[0]
    if spec.lanes and count != spec.lanes.count:
        raise BackendError(f"this model has {spec.lanes.count} lanes, so it runs as that many ranks, not {count}")
    if count % len(gpus):
        raise BackendError(f"{count} ranks can't be spread evenly over {len(gpus)} cards")
    if other := next((gpu for gpu in gpus if gpu.capability != first.capability), None):
        raise BackendError(f"all ranks must round alike, so {first.name} can't work with {other.name}")
    least = {name: min(getattr(gpu, name) for gpu in gpus) for name in ("sms", "shared_bytes", "memory_bytes")}
    gpu = replace(first, watchdog=any(gpu.watchdog for gpu in gpus), **least)
    return Plan(shard(spec, count), gpu, changes or {}, ranks=count, card_ranks=count // len(gpus))


def multi_token(plan: Plan, drafter: DrafterSpec | None = None) -> Plan:
    """The same for as many tokens a step as shared memory holds, which may be one.

    Raises BackendError if the kernel can't run the drafter.
    """
    for step_tokens in (MAX_STEP_TOKENS, 4):
        with suppress(BackendError):
            return replace(plan, step_tokens=step_tokens, drafter=drafter)
    return replace(plan, step_tokens=4, drafter=drafter) if drafter else plan
