"""Each kind of mixer as the kernel holds it. Static assertions in the kernel check the byte counts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

from ...model.mixers import Attention, DeltaNet, LatentAttention, Mixer, Rope
from ...model.spec import NEVER_QUANTISED, LayerSpec
from .shapes import Grid, Matrix, Vector, round_up

NARROW_HEAD = 128  # Channels. One warp holds a tile of such heads' keys and values.
_MMA_COLUMNS = 8
_Spec = TypeVar("_Spec", bound=Mixer)
_Cached = TypeVar("_Cached", Attention, LatentAttention)
Constants = dict[str, float]


@dataclass(frozen=True)
class MixerKind(ABC, Generic[_Spec]):
    spec: _Spec
    rms_eps: float
    output_norm: bool
    grid: Grid

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        """In reading order."""
        return {name: self._matrix(name, shape) for name, shape in self.spec.matrices(self.grid.hidden).items()}

    @property
    def vectors(self) -> dict[str, Vector]:
        norm = self.grid.norm(self.grid.hidden)
        return {"attention_norm": norm, **self._vectors, **({"attention_out_norm": norm} if self.output_norm else {})}

    @property
    def constants(self) -> Constants:
        flags = dict.fromkeys(("recurrent", "latent", "out_bias"), False)
        return flags | self._constants | {"rms_eps": float(self.rms_eps)}

    @property
    def exchanges_output(self) -> bool:
        """Whether "out" reads activations, as an MLP's "down" does, and so may take them in windows."""
        return True

    @property
    def whole_columns(self) -> int:
        """The longest input that can't come in windows."""
        windowed = ("out",) if self.exchanges_output else ()
        return max(matrix.columns for name, matrix in self.matrices.items() if name not in windowed)

    @property
    def mailbox_bytes(self) -> int:
        """One node's, in kernels/comm/buffers.cuh, at most."""
        output = 2 * self.matrices["out"].columns + 256 if self.exchanges_output else 0
        return 4 * self.matrices["qkv"].rows + output + self._mailbox_bytes

    @property
    def draft_log_bytes(self) -> int:
        """Of one layer."""
        return 0

    @property
    @abstractmethod
    def scratch_bytes(self) -> int:
        """Of shared memory."""

    @property
    @abstractmethod
    def _vectors(self) -> dict[str, Vector]: ...

    @property
    @abstractmethod
    def _constants(self) -> Constants: ...

    @property
    @abstractmethod
    def _mailbox_bytes(self) -> int: ...

    def _matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return Matrix(*shape, None if name in NEVER_QUANTISED else self.grid.format)


class _SplitKv(MixerKind[_Cached]):
    """What the two kinds of attention share: kernels/attention/schedule.cuh."""

    @property
    @abstractmethod
    def _cached(self) -> tuple[int, int, int, int]:
        """A position's parts and KV heads in the cache, and a key's and a value's channels."""

    @property
    @abstractmethod
    def _wide(self) -> bool: ...

    @property
    def _group_heads(self) -> int:
        """Query heads of a GQA group: as many of one KV head's as the MMA has columns."""
        group = self.spec.heads // self._cached[1]
        return max(n for n in range(1, self._columns + 1) if group % n == 0)

    @property
    def _bundle_nodes(self) -> int:
        """Nodes that share a task of attention. Alone they are faster, for as long as each task has its own block."""
        grid = self.grid
        crowded = 2 * grid.step_tokens * self._groups > grid.blocks and self._cached[2] <= 64
        bundles = (crowded if grid.tuning.bundles is None else grid.tuning.bundles) and not self._wide
        return min(grid.step_tokens, self._columns // self._group_heads) if bundles else 1

    @property
    def _long_splits(self) -> int:
        return max(1, self.grid.blocks // self._groups)

    @property
    def _short_splits(self) -> int:
        return min(self.grid.tuning.short_splits, self._long_splits)

    @property
    def _columns(self) -> int:
        return min(_MMA_COLUMNS, self.grid.tuning.warps)

    @property
    def _groups(self) -> int:
        return self.spec.heads // self._group_heads

    @property
    def scratch_bytes(self) -> int:
        """AttentionScratch, of kernels/attention/tile.cuh."""
        (parts, _, head_dim, _), warps = self._cached, self.grid.tuning.warps
        query, uncached = 2 * (head_dim + 32), 2 * self.grid.step_tokens * parts * head_dim
        if self._wide:
            return self._group_heads * query + 1024 * warps + uncached
        column = query + 4 * warps * (head_dim + 6)
        return self._bundle_nodes * (self._group_heads * column + 2 * head_dim) + uncached

    @property
    def _constants(self) -> Constants:
        planned = ("wide", "group_heads", "bundle_nodes", "short_splits", "long_splits")
        return {
            "heads": self.spec.heads,
            **dict(zip(("cache_parts", "kv_heads", "head_dim", "value_dim"), self._cached, strict=True)),
            **{name: getattr(self, f"_{name}") for name in planned},
            "score_scale": float(self.spec.score_scale),
        }

    @property
    def _mailbox_bytes(self) -> int:
        heads, short = self.spec.heads, self._short_splits
        split = round_up(2 * heads * self._cached[3], 128) + 4 * self.grid.tuning.warps * round_up(heads, 32)
        return split * (short * (short + 1) // 2 + self._long_splits) + 256


class _Attention(_SplitKv[Attention]):
    @property
    def exchanges_output(self) -> bool:
        return self._wide or self.spec.gated

    @property
    def _cached(self) -> tuple[int, int, int, int]:
        return 2, self.spec.kv_heads, self.spec.head_dim, self.spec.head_dim

    @property
    def _wide(self) -> bool:
        return self.spec.head_dim > NARROW_HEAD

    @property
    def _vectors(self) -> dict[str, Vector]:
        """Those that the model lacks are zero, and never read."""
        return {
            "qkv_bias": Vector((self.spec.qkv_dim,)),
            "out_bias": Vector((self.grid.hidden,)),
            **dict.fromkeys(("q_norm", "k_norm"), self.grid.norm(self.spec.head_dim)),
            "sinks": Vector((round_up(self.spec.heads, 64),)),
        }

    @property
    def _constants(self) -> Constants:
        flags = ("qkv_bias", "out_bias", "qk_norm", "sinks", "gated", "v_norm", "v_from_k")
        own = {name: getattr(self.spec, name) for name in flags} | {"query_growth": bool(self.spec.rope.query_growth)}
        return super()._constants | own | {"rope_dim": self.spec.head_dim, "centred_pairs": self.spec.centred_pairs}


class _Latent(_SplitKv[LatentAttention]):
    @property
    def _cached(self) -> tuple[int, int, int, int]:
        return 1, 1, self.spec.cached_values, self.spec.kv_rank

    @property
    def _wide(self) -> bool:
        return True

    @property
    def _vectors(self) -> dict[str, Vector]:
        return {name: self.grid.norm(size) for name, (size,) in self.spec.vectors(self.grid.hidden).items()}

    @property
    def _constants(self) -> Constants:
        own = {name: getattr(self.spec, name) for name in ("q_rank", "plain_dim", "rope_dim")}
        return super()._constants | own | {"latent": True, "latent_eps": float(self.spec.latent_eps)}

    @property
    def _mailbox_bytes(self) -> int:
        return super()._mailbox_bytes + 4 * (self.spec.q_dim + self.spec.heads * self.spec.kv_rank) + 256

    def _matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        matrix = super()._matrix(name, shape)
        return replace(matrix, heads=self.spec.heads, run=1 + (name == "v_up")) if name in NEVER_QUANTISED else matrix


class _DeltaNet(MixerKind[DeltaNet]):
    @property
    def draft_log_bytes(self) -> int:
        """DraftLog, of kernels/delta_net/state.cuh."""
        return self.grid.step_tokens * (self.spec.value_heads * self._update_bytes + 4 * self.spec.conv_dim)

    @property
    def scratch_bytes(self) -> int:
        """DeltaScratch, of kernels/delta_net/delta_rule.cuh."""
        return self.grid.step_tokens * (self._update_bytes + 4 * (self.spec.key_dim + 2 * self.spec.value_dim) + 16)

    @property
    def _update_bytes(self) -> int:
        return 4 * (self.spec.key_dim + self.spec.value_dim) + 16

    @property
    def _vectors(self) -> dict[str, Vector]:
        net = self.spec
        return {
            "conv": Vector((net.conv_width, net.conv_dim)),
            **dict.fromkeys(("decay_rate", "step_bias"), Vector((round_up(net.value_heads, 32),), fp32=True)),
            "head_norm": self.grid.norm(net.value_dim),
        }

    @property
    def _constants(self) -> Constants:
        net, sizes = self.spec, ("key_heads", "key_dim", "value_dim", "conv_width", "conv_dim")
        own = {"recurrent": True, "heads": net.value_heads, "score_scale": net.key_dim**-0.5}
        return own | {name: getattr(net, name) for name in sizes}

    @property
    def _mailbox_bytes(self) -> int:
        return 128


AnyMixer = MixerKind[Attention] | MixerKind[LatentAttention] | MixerKind[DeltaNet]


def mixer_kind(layer: LayerSpec, grid: Grid) -> AnyMixer:
    """Equal for layers that differ only in their window or their RoPE's table, which are data."""
    mixer, rest = layer.kind.mixer, (layer.rms_eps, layer.output_norms, grid)
    if isinstance(mixer, DeltaNet):
        return _DeltaNet(mixer, *rest)
    rope = Rope((), query_growth=mixer.rope.query_growth)
    if isinstance(mixer, LatentAttention):
        return _Latent(replace(mixer, rope=rope), *rest)
    return _Attention(replace(mixer, rope=rope), *rest)
