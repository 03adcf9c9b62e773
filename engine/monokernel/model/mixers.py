"""The stage of a layer that mixes positions. Each kind begins with a matrix "qkv" and ends with a matrix "out"."""

from dataclasses import dataclass
from typing import ClassVar

Shapes = dict[str, tuple[int, int]]  # Matrices' rows and columns, by name.
VectorShapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, as the angle that each pair of a head's channels turns per position."""

    frequencies: tuple[float, ...]  # Channel i pairs with channel i + head_dim / 2. A pair with 0 is left as it is.
    scale: float = 1.0  # Multiplies cos and sin (YaRN, LongRoPE).
    trained: int = 0  # The length of text before it was stretched. Only the next two use it.
    long_frequencies: tuple[float, ...] = ()  # For all positions of a text that is longer than `trained` (LongRoPE).
    query_growth: float = 0.0  # Queries are multiplied by 1 + query_growth * ln(1 + position // trained).

    def is_long(self, length: int) -> bool:
        return bool(self.long_frequencies) and length > self.trained


@dataclass(frozen=True)
class Attention:
    """The rows of "qkv" are queries, keys, values and gates, each head by head."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0  # Positions attended to, the current one included. 0 means all.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # Each head has one more score, a weight of the model, for a position whose value is zero.
    scale: float | None = None  # Of the scores, where it is not head_dim ** -0.5.
    gated: bool = False  # Each channel of the output is multiplied by the sigmoid of its gate.
    v_norm: bool = False  # Each head's values get an RMSNorm without weights.
    v_from_k: bool = False  # There are no value rows: the values are the keys before their norm and RoPE.
    centred_pairs: int = 0  # After RoPE, this many of a key's last pairs of channels have their bias taken off again.

    state_values: ClassVar[int] = 0

    @property
    def q_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_dim(self) -> int:
        return (1 + self.gated) * self.q_dim + (2 - self.v_from_k) * self.kv_dim

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    @property
    def cached_values(self) -> int:
        """For each position."""
        return 2 * self.kv_dim

    def matrices(self, hidden: int) -> Shapes:
        return {"qkv": (self.qkv_dim, hidden), "out": (hidden, self.q_dim)}

    def vectors(self, hidden: int) -> VectorShapes:
        return sized(
            qkv_bias=self.qkv_bias * self.qkv_dim,
            out_bias=self.out_bias * hidden,
            q_norm=self.qk_norm * self.head_dim,
            k_norm=self.qk_norm * self.head_dim,
            sinks=self.sinks * self.heads,
        )


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), in its absorbed form: all heads attend to one cached vector a position.

    "qkv" gives the queries' latent, the keys' and values' latent, and `rope_dim` key channels that all heads share.
    "q_up" makes each head's query, of `plain_dim` channels and then `rope_dim`. Without a `q_rank`, "qkv" does that.
    A head's rows of "k_up" carry its plain channels into the latent, and those of "v_up" carry its output out of it.
    """

    heads: int
    q_rank: int
    kv_rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int
    rope: Rope
    score_scale: float
    latent_eps: float  # Of the RMSNorms of the two latents.

    window: ClassVar[int] = 0
    state_values: ClassVar[int] = 0

    @property
    def q_dim(self) -> int:
        return self.heads * (self.plain_dim + self.rope_dim)

    @property
    def cached_values(self) -> int:
        return self.kv_rank + self.rope_dim

    def matrices(self, hidden: int) -> Shapes:
        return {
            "qkv": ((self.q_rank or self.q_dim) + self.cached_values, hidden),
            **({"q_up": (self.q_dim, self.q_rank)} if self.q_rank else {}),
            "k_up": (self.heads * self.kv_rank, self.plain_dim),
            "v_up": (self.heads * self.value_dim, self.kv_rank),
            "out": (hidden, self.heads * self.value_dim),
        }

    def vectors(self, hidden: int) -> VectorShapes:
        return sized(q_norm=self.q_rank, k_norm=self.kv_rank)


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net, which keeps a matrix for each value head in place of a cache.

    The rows of "qkv" are queries, keys and values, which pass through a causal convolution; then the output's gates;
    then each value head's write strength, and each one's time step. Neighbouring value heads share a key head.
    """

    key_heads: int
    value_heads: int
    key_dim: int  # Of one head, as is the next.
    value_dim: int
    conv_width: int

    window: ClassVar[int] = 0
    cached_values: ClassVar[int] = 0

    @property
    def out_dim(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.out_dim

    @property
    def qkv_dim(self) -> int:
        return self.conv_dim + self.out_dim + 2 * self.value_heads

    @property
    def state_values(self) -> int:
        """In FP32: the heads' matrices, and the convolution's earlier inputs."""
        return self.key_dim * self.out_dim + (self.conv_width - 1) * self.conv_dim

    def matrices(self, hidden: int) -> Shapes:
        return {"qkv": (self.qkv_dim, hidden), "out": (hidden, self.out_dim)}

    def vectors(self, hidden: int) -> VectorShapes:
        own = sized(decay_rate=self.value_heads, step_bias=self.value_heads, head_norm=self.value_dim)
        return {"conv": (self.conv_width, self.conv_dim), **own}


Mixer = Attention | LatentAttention | DeltaNet


def sized(**sizes: int) -> VectorShapes:
    """A size of 0 means that there is no such vector."""
    return {name: (size,) for name, size in sizes.items() if size}
