"""One kind of layer as the kernel holds it: padded, and dealt to a grid of blocks."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod

from ...model.spec import GROUP, GROUP_BYTES, Format, LayerSpec
from .tuning import Tuning

TILE_ROWS, PART_COLUMNS = 16, 32
_MMA_COLUMNS = 8
VectorShapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Matrix:
    """As kernels/pipeline/matrix.cuh deals it out."""

    rows: int
    columns: int
    format: Format | None
    run: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def max_rows(self, blocks: int) -> int:
        return ceil(self.rows / self.run / blocks) * self.run

    def packed_bytes(self, blocks: int) -> int:
        """A quantised format pads each block's last tile."""
        if not self.format:
            return 2 * self.rows * self.columns
        runs, longer = divmod(self.rows // self.run, blocks)
        short, long = (round_up(round_up(n * self.run, 2) * GROUP_BYTES[self.format], 16) for n in (runs, runs + 1))
        return self.columns // GROUP * (longer * long + (blocks - longer) * short)


@dataclass(frozen=True)
class LayerKind:
    spec: LayerSpec
    hidden: int  # Padded with zeros to whole K-tiles, as is the MLP's width.
    tile_k: int
    format: Format | None  # Of all but the router and the experts.
    blocks: int
    tuning: Tuning
    step_tokens: int

    @property
    def intermediate(self) -> int:
        return round_up(self.spec.ffn.intermediate, self.tile_k)

    @property
    def experts(self) -> int:
        """A dense MLP counts as one, which is always `active`."""
        return self.spec.experts.count if self.spec.experts else 1

    @property
    def active(self) -> int:
        return self.spec.experts.active if self.spec.experts else 1

    @property
    def router(self) -> Matrix:
        """Padded, so that every block has a row."""
        return Matrix(max(self.experts, self.blocks), self.hidden, None)

    @cached_property
    def mlp(self) -> dict[str, Matrix]:
        """The MLP's matrices, or one expert's."""
        format = self.spec.experts.format if self.spec.experts else self.format
        shapes = replace(self.spec.ffn, intermediate=self.intermediate).matrices(self.hidden)
        return {name: Matrix(*shape, format, 4 if name == "gate_up" else 1) for name, shape in shapes.items()}

    @cached_property
    def stream(self) -> dict[str, Matrix]:
        """`LayerSpec.matrices`, padded."""
        padded = self.mlp | {"router": self.router}
        shapes = self.spec.matrices(self.hidden)
        return {name: padded.get(name) or Matrix(*shape, self.format) for name, shape in shapes.items()}

    @property
    def packed_bytes(self) -> int:
        """With its experts."""
        experts = sum(matrix.packed_bytes(self.blocks) for matrix in self.mlp.values()) if self.spec.experts else 0
        return sum(matrix.packed_bytes(self.blocks) for matrix in self.stream.values()) + self.experts * experts

    @property
    def vector_shapes(self) -> VectorShapes:
        """MixerVectors and then FfnVectors, of kernels/layers/vectors.cuh."""
        hidden, mixer = self.hidden, self.spec.attention
        each = (self.experts,) if self.spec.experts and self.spec.ffn.bias else ()
        return {
            "attention_norm": (hidden,),
            "qkv_bias": (mixer.qkv_dim,),
            "out_bias": (hidden,),
            **dict.fromkeys(("q_norm", "k_norm"), (mixer.head_dim,)),
            "sinks": (round_up(mixer.heads, 64),),
            "mlp_norm": (hidden,),
            "gate_up_bias": (*each, 2 * self.intermediate),
            "down_bias": (*each, hidden),
            "router_bias": (round_up(self.router.rows, 64),),
        }

    @property
    def vector_values(self) -> int:
        return sum(map(prod, self.vector_shapes.values()))

    @property
    def group_heads(self) -> int:
        """Query heads of a GQA group: as many of one KV head's as the MMA has columns."""
        group = self.spec.attention.heads // self.spec.attention.kv_heads
        return max(n for n in range(1, self._columns + 1) if group % n == 0)

    @property
    def bundle_nodes(self) -> int:
        """Nodes that share a task of attention. Alone they are faster, for as long as each task has its own block."""
        crowded = 2 * self.step_tokens * self._groups > self.blocks and self.spec.attention.head_dim <= 64
        bundles = crowded if self.tuning.bundles is None else self.tuning.bundles
        return min(self.step_tokens, self._columns // self.group_heads) if bundles else 1

    @property
    def long_splits(self) -> int:
        return max(1, self.blocks // self._groups)

    @property
    def short_splits(self) -> int:
        return min(self.tuning.short_splits, self.long_splits)

    @property
    def attention_bytes(self) -> int:
        """AttentionScratch, of kernels/attention/tile.cuh."""
        head_dim = self.spec.attention.head_dim
        column = 2 * (head_dim + 32) + 4 * self.tuning.warps * (head_dim + 6)
        return self.bundle_nodes * (self.group_heads * column + 2 * head_dim) + 4 * self.step_tokens * head_dim

    @property
    def mixer_mailbox_bytes(self) -> int:
        """One node's MixerBuffers, of kernels/comm/buffers.cuh, at most."""
        mixer, short = self.spec.attention, self.short_splits
        split = round_up(2 * mixer.q_dim, 128) + 4 * self.tuning.warps * round_up(mixer.heads, 32)
        return 4 * (3 * self.hidden + mixer.qkv_dim) + split * (short * (short + 1) // 2 + self.long_splits) + 256

    @property
    def ffn_mailbox_bytes(self) -> int:
        return 2 * self.active * self.intermediate + 4 * self.router.rows + 256

    @property
    def _columns(self) -> int:
        return min(_MMA_COLUMNS, self.tuning.warps)

    @property
    def _groups(self) -> int:
        return self.spec.attention.heads // self.group_heads


def round_up(size: int, multiple: int) -> int:
    return ceil(size / multiple) * multiple
