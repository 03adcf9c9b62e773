"""Fits the kernel to a model and a GPU. Pure arithmetic: static assertions in the kernel check its byte counts."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from typing import Any

from ...errors import BackendError
from ...model.drafter import DrafterSpec
from ...model.spec import GROUP, Format, LayerSpec, ModelSpec
from ..ngram.proposer import MAX_STEP_TOKENS
from ..ngram.table import TOKEN_BITS
from .probe import Gpu
from .profile import stages_of
from .shapes import PART_COLUMNS, LayerKind, Matrix, round_up
from .support import lacks
from .tuning import Tuning, tuning_for

STREAM_ALIGNMENT = 256
_MAX_EXPERTS, _MAX_ACTIVE = 512, 32  # A warp holds a token's scores in registers.
_MAX_KINDS = 3  # Each has a byte of State::tags.
_LEAST_RING_BYTES = 40 * 1024  # The largest round of a GEMV, and a slot.


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    gpu: Gpu
    changes: Mapping[str, Any] = field(default_factory=dict)  # To the tuning, for tests and experiments.
    traced: bool = False
    # Neither of these changes the streams, or any bit of the logits.
    step_tokens: int = 1  # The most tokens in a step.
    drafter: DrafterSpec | None = None

    def __post_init__(self) -> None:
        if reason := obstacle(self.spec) or self._drafter_obstacle():
            raise BackendError(reason)
        if self.slots * self.slot_bytes < _LEAST_RING_BYTES:
            raise BackendError(
                f"this model needs {self._workspace_bytes + _LEAST_RING_BYTES:,} bytes of shared memory a block; "
                f"{self.gpu.name} has {self.gpu.shared_bytes:,}"
            )

    @cached_property
    def tuning(self) -> Tuning:
        return replace(tuning_for(self.spec, self.gpu, self.drafter is not None), **self.changes)

    @property
    def dtype(self) -> str:
        """FP32 checkpoints are rounded to BF16, which has their range."""
        return "float16" if self.spec.dtype == "float16" else "bfloat16"

    @cached_property
    def hidden(self) -> int:
        """Padded with zeros to whole K-tiles."""
        return round_up(self.spec.hidden, _tile_k(self.spec.format))

    @cached_property
    def blocks(self) -> int:
        """At most one for each SM, and none without a row of every matrix.

        Each writes its own rows of the residual. Exchanges are faster when those fill whole parts of a cache line,
        and with fewer blocks to wait for, by more than the idle SMs cost.
        """
        spec, multiple = self.spec, self.tuning.row_multiple
        narrowest = round_up(min(kind.ffn.intermediate for kind in spec.kinds), _tile_k(spec.format))
        most = min(self.gpu.sms, self.hidden, narrowest // 2, spec.attention.qkv_dim, spec.vocab)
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
        return tuple(self._kind(kind, self.spec.layer_format, _tile_k(self.spec.format)) for kind in self.spec.kinds)

    @cached_property
    def schedule(self) -> tuple[int, ...]:
        """Each layer's place in `kinds`."""
        return tuple(self.spec.kinds.index(layer.kind) for layer in self.spec.layers)

    @property
    def routed_kind(self) -> LayerKind:
        """In a dense model, the first."""
        return next((kind for kind in self.kinds if kind.spec.experts), self.kinds[0])

    @property
    def head(self) -> Matrix:
        return Matrix(self.spec.vocab, self.hidden, self.spec.head_format)

    @property
    def vector_values(self) -> int:
        """That each layer has space for."""
        return max(kind.vector_values for kind in self.kinds)

    @property
    def stream_bytes(self) -> int:
        """With the experts."""
        layers = sum(count * self.kinds[index].packed_bytes for index, count in Counter(self.schedule).items())
        return layers + self.head.packed_bytes(self.blocks) + self._stream_padding

    @cached_property
    def draft_kind(self) -> LayerKind:
        """The drafter's layer. It is quantised wherever its sizes allow, since it can't change the text."""
        assert self.drafter
        whole = self.hidden % GROUP == 0 and self.drafter.layer.attention.q_dim % GROUP == 0
        format = self.tuning.draft_format if whole else None
        return self._kind(self.drafter.layer, format, _tile_k(format))

    @property
    def draft_matrices(self) -> dict[str, Matrix]:
        """In the order of its streams. QKV's columns for the embedding and for the state are two matrices."""
        assert self.drafter
        kind = self.draft_kind
        fusion = {f"fc{tap}": Matrix(self.hidden, self.hidden, kind.format) for tap in range(len(self.drafter.taps))}
        head = Matrix(self.drafter.vocab, self.hidden, kind.format)
        return {**fusion, "qkv_embedding": kind.stream["qkv"], **kind.stream, "head": head}

    @property
    def draft_stream_bytes(self) -> int:
        return sum(matrix.packed_bytes(self.blocks) for matrix in self.draft_matrices.values()) + self._stream_padding

    # Shared memory.

    @property
    def input_columns(self) -> int:
        """Of each token's input to a GEMV, that shared memory holds in a step of several."""
        windows = (min(kind.intermediate, self.tuning.window_columns) for kind in self.kinds)
        return round_up(max(self.hidden, self.spec.attention.q_dim, *windows), 64)

    @cached_property
    def whole_columns(self) -> int:
        """The same for one token. A dense MLP's longer vector comes in windows, where it would leave a short ring."""
        kinds, least = self._all_kinds, self.tuning.single_window_columns
        longest = max(self.hidden, *(max(kind.spec.attention.q_dim, kind.active * kind.intermediate) for kind in kinds))
        if self.gpu.shared_bytes - 2 * longest >= 1024 * self.tuning.spare_kb:
            return longest
        routed = (kind.active * kind.intermediate for kind in kinds if kind.spec.experts)
        return min(longest, max(least, self.hidden, *(kind.spec.attention.q_dim for kind in kinds), *routed))

    @property
    def input_values(self) -> int:
        return max(self.whole_columns, (self.step_tokens > 1) * self.step_tokens * (self.input_columns + 32))

    @property
    def attention_bytes(self) -> int:
        return max(kind.attention_bytes for kind in self._all_kinds)

    @property
    def logit_rows(self) -> int:
        return ceil(max(self.spec.vocab, self.drafter.vocab if self.drafter else 0) / self.blocks)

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
        node = self.kinds[0].mixer_mailbox_bytes + sum(kind.ffn_mailbox_bytes for kind in self._all_kinds)
        node += self.draft_kind.mixer_mailbox_bytes if self.drafter else 0
        return self.step_tokens * node + 16 * self.blocks * (1 + self.tuning.warps) + 1024

    @property
    def trace_marks(self) -> int:
        """A step's start, then the end of each stage."""
        return 1 + len(stages_of(self.spec))

    def _kind(self, spec: LayerSpec, format: Format | None, tile_k: int) -> LayerKind:
        return LayerKind(spec, self.hidden, tile_k, format, self.blocks, self.tuning, self.step_tokens)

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
        tuning, warps, tokens, routed = self.tuning, self.tuning.warps, self.step_tokens, self.routed_kind
        stage = max(2 * self.input_values, self.attention_bytes, 2 * self.hidden + 4 * self.logit_rows)
        sums = 8 * warps * max(tuning.batch_rows, tokens * (tuning.multi_batch_rows + 8))
        nodes = tokens * (4 * ceil(self.hidden / self.blocks) + 4 * warps + 56)
        routes = tokens * (6 * routed.active + round_up(routed.experts, 32)) + 32 if self.spec.experts else 0
        return round_up(stage + sums + nodes + routes + 20 * warps + 640, 128) + self.draft_shared_bytes

    def _drafter_obstacle(self) -> str | None:
        if not (drafter := self.drafter):
            return None
        if drafter.mtp:
            return "it lacks MTP layers"
        if drafter.hidden != self.spec.hidden:
            return f"the drafter's hidden size, {drafter.hidden}, is not the model's"
        if reason := _head_obstacle(drafter.layer.attention.head_dim, "the drafter's"):
            return reason
        if any(matrix.rows // matrix.run < self.blocks for matrix in self.draft_matrices.values()):
            return f"the drafter is too small to share among {self.blocks} blocks"
        return None


def obstacle(spec: ModelSpec) -> str | None:
    """Why the kernel can't run this model on any card."""
    if missing := lacks(spec):
        return f"the kernel lacks {', '.join(missing)}"
    experts = spec.experts
    if reason := _head_obstacle(spec.attention.head_dim, "this model's"):
        return reason
    if len(spec.kinds) > _MAX_KINDS:
        return f"the kernel runs up to {_MAX_KINDS} kinds of layer; this model has {len(spec.kinds)}"
    if experts and (experts.count > _MAX_EXPERTS or experts.active > _MAX_ACTIVE):
        return (
            f"the kernel chooses up to {_MAX_ACTIVE} of {_MAX_EXPERTS} experts; "
            f"this model chooses {experts.active} of {experts.count}"
        )
    if spec.layer_format and spec.attention.q_dim % GROUP:
        return f"with quantised weights the kernel needs heads that total a multiple of {GROUP} channels"
    if spec.vocab >= (1 << TOKEN_BITS) - 1:
        return f"the kernel runs vocabularies of under 2**{TOKEN_BITS} tokens, not {spec.vocab:,}"
    return None


def multi_token(plan: Plan, drafter: DrafterSpec | None = None) -> Plan:
    """The same for as many tokens a step as shared memory holds, which may be one.

    Raises BackendError if the kernel can't run the drafter.
    """
    for step_tokens in (MAX_STEP_TOKENS, 4):
        with suppress(BackendError):
            return replace(plan, step_tokens=step_tokens, drafter=drafter)
    return replace(plan, step_tokens=4, drafter=drafter) if drafter else plan


def _head_obstacle(head_dim: int, whose: str) -> str | None:
    runs = head_dim % PART_COLUMNS == 0 and head_dim <= 128
    return None if runs else f"the kernel runs heads of 32, 64, 96 or 128 channels; {whose} have {head_dim}"


def _tile_k(format: Format | None) -> int:
    return GROUP if format else PART_COLUMNS
