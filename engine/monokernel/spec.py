"""A decoder's architecture, free of any family's names."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["bfloat16", "float16", "float32"]
Format = Literal["fp8", "int4"]

GROUP = 64  # Columns of a quantised matrix that share a scale.
GROUP_BYTES: dict[Format, int] = {"fp8": 66, "int4": 36}  # The codes, the scale and any zero point.


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, as the angle that each pair of a head's channels turns per position."""

    frequencies: tuple[float, ...]  # Channel i pairs with channel i + head_dim / 2.
    scale: float = 1.0  # Multiplies cos and sin (YaRN).


@dataclass(frozen=True)
class ModelSpec:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_positions: int
    rms_eps: float
    rope: Rope
    windows: tuple[int, ...]  # Per layer: positions attended to, the current one included. 0 means all.
    dtype: Dtype = "bfloat16"
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    layer_format: Format | None = None  # Of the layers' four matrices. None is unquantised.
    head_format: Literal["fp8"] | None = None

    @property
    def q_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def qkv_dim(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def parameters_per_layer(self) -> int:
        """The four matrices; norms and biases add less than 0.1%."""
        return self.hidden * (self.qkv_dim + self.q_dim + 3 * self.intermediate)

    @property
    def parameters_per_token(self) -> int:
        """What one decode step reads: the LM head, but only one row of the embedding table."""
        return self.layers * self.parameters_per_layer + self.vocab * self.hidden

    def weight_bytes_per_token(self, value_bytes: int = 2) -> int:
        """`parameters_per_token` in bytes, as the kernel holds them. An unquantised value takes `value_bytes`."""

        def size(values: int, format: Format | None) -> int:
            return values * GROUP_BYTES[format] // GROUP if format else values * value_bytes

        layers = size(self.layers * self.parameters_per_layer, self.layer_format)
        return layers + size(self.vocab * self.hidden, self.head_format)

    def kv_values_per_token(self, position: int) -> int:
        """Cached keys and values that a decode step at `position` reads."""
        attended = sum(min(position + 1, window or position + 1) for window in self.windows)
        return attended * 2 * self.kv_heads * self.head_dim
