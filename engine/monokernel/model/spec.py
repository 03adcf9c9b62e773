"""A decoder's architecture, as a spec for each layer. No family is named here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, Self

from .formats import GROUP as GROUP
from .formats import MX_GROUP as MX_GROUP
from .formats import Format as Format
from .formats import matrix_bytes as matrix_bytes
from .lanes import Lanes
from .mixers import Attention as Attention
from .mixers import DeltaNet, LatentAttention, Mixer, VectorShapes, sized
from .mixers import Rope as Rope
from .mixers import Shapes as Shapes
from .tensor_names import LLAMA_NAMES, TensorNames

Dtype = Literal["bfloat16", "float16", "float32"]

CLAMPED_GATE_SLOPE = 1.702
NEVER_QUANTISED = ("router", "k_up", "v_up")
OF_EXPERTS = "experts."  # Before the name of an expert's matrix, where a shared expert's has the same one.
Formats = tuple[Format | None, ...]  # A matrix's one, or in "qkv" one for each of `LayerSpec.qkv_parts`.


@dataclass(frozen=True)
class Mlp:
    intermediate: int
    bias: bool = False
    # With a limit, an activation is g * sigmoid(CLAMPED_GATE_SLOPE * g) * (u + 1) in place of silu(gate) * up,
    # where g is the gate capped at the limit, and u is up within plus and minus the limit.
    gate_limit: float | None = None
    activation: Literal["silu", "gelu"] = "silu"  # Of the gate. GELU is its tanh approximation.

    def matrices(self, hidden: int) -> Shapes:
        return {"gate_up": (2 * self.intermediate, hidden), "down": (hidden, self.intermediate)}

    def vectors(self, hidden: int) -> VectorShapes:
        return sized(gate_up_bias=self.bias * 2 * self.intermediate, down_bias=self.bias * hidden)


@dataclass(frozen=True)
class SigmoidRouting:
    """An expert's weight is the sigmoid of its score. Experts are chosen by that plus their `choice_bias`."""

    scale: float = 1.0  # Multiplies the weights, once they are renormalised.
    # Of `groups` runs of experts, only those with the greatest sums of their best two are chosen from.
    groups: int = 1
    active_groups: int = 1


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """Many such MLPs. A router scores them, and a token takes the sum of the best few, weighted by their softmax."""

    count: int
    active: int
    renormalise: bool = True  # Whether the chosen ones' weights are divided by their sum.
    router_bias: bool = False
    format: Format | None = None  # Of each expert's two matrices. The router is never quantised.
    sigmoid: SigmoidRouting | None = None  # In place of the softmax.
    shared: int = 0  # The width of an expert that every token takes. It is the layer's own "gate_up" and "down".
    shared_gate: bool = False  # The router has one more row, whose sigmoid is the shared expert's weight.
    # The router and the experts each read the residual through a norm of their own, each expert's weight has a scale,
    # and the experts' sum and the shared expert's output are each normalised before they are added.
    apart: bool = False

    def vectors(self, hidden: int) -> VectorShapes:
        norms = ("router_norm", "experts_norm", "experts_out_norm", "shared_out_norm")
        return {name: (self.count, *shape) for name, shape in super().vectors(hidden).items()} | sized(
            router_bias=self.router_bias * self.count,
            choice_bias=bool(self.sigmoid) * self.count,
            expert_scales=self.apart * self.count,
            **dict.fromkeys(norms, self.apart * hidden),
        )


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    ffn: Mlp
    rms_eps: float
    output_norms: bool = False  # Each stage's output gets an RMSNorm before it joins the residual.
    scaled: bool = False  # Last of all, the residual is multiplied by a weight of the layer.
    formats: tuple[tuple[str, Formats], ...] = ()  # Of the matrices that don't have the model's or the experts' own.

    @property
    def attention(self) -> Attention:
        """For code that runs no other mixer."""
        assert isinstance(self.mixer, Attention)
        return self.mixer

    @property
    def rope(self) -> Rope | None:
        return None if isinstance(self.mixer, DeltaNet) else self.mixer.rope

    @property
    def experts(self) -> Experts | None:
        return self.ffn if isinstance(self.ffn, Experts) else None

    @property
    def dense(self) -> Mlp | None:
        """The MLP that every token takes: in a routed layer, the shared expert."""
        if not (experts := self.experts):
            return self.ffn
        return Mlp(experts.shared, activation=experts.activation) if experts.shared else None

    @property
    def kind(self) -> "LayerSpec":
        """Layers of one kind share their code in the kernel, where the window and the formats are data."""
        return replace(self.with_attention(window=0), formats=())

    @property
    def qkv_parts(self) -> tuple[int, ...]:
        """The runs of its rows that a checkpoint may store apart. Some may be empty."""
        mixer = self.mixer
        if isinstance(mixer, DeltaNet):
            return mixer.conv_dim, mixer.out_dim, mixer.value_heads, mixer.value_heads
        if isinstance(mixer, LatentAttention):
            return mixer.q_rank or mixer.q_dim, mixer.cached_values
        return mixer.q_dim, mixer.kv_dim, mixer.kv_dim * (not mixer.v_from_k), mixer.q_dim * mixer.gated

    def stacked(self, matrix: str, stored: Sequence[Format | None]) -> Formats:
        """From those of the projections that make a matrix. Only "qkv" can mix them: the others are then widened."""
        if len(set(stored)) == 1 or matrix != "qkv":
            return (stored[0] if len(set(stored)) == 1 else None,)
        if isinstance(self.mixer, Attention):  # The gates are stored with the queries.
            return stored[0], stored[1], stored[-1], stored[0]
        return tuple(format for format in stored for _ in range(len(self.qkv_parts) // len(stored)))

    def with_attention(self, **changes: Any) -> Self:
        """Other mixers stay as they are."""
        return replace(self, mixer=replace(self.mixer, **changes)) if isinstance(self.mixer, Attention) else self

    def matrices(self, hidden: int) -> Shapes:
        """Those that every token reads, in the order that it reads them. The kernel's layout follows from this."""
        router = {"router": (self.experts.count + self.experts.shared_gate, hidden)} if self.experts else {}
        return self.mixer.matrices(hidden) | router | (self.dense.matrices(hidden) if self.dense else {})

    def all_matrices(self, hidden: int) -> Shapes:
        """With one expert's."""
        experts = self.experts.matrices(hidden) if self.experts else {}
        return self.matrices(hidden) | {OF_EXPERTS + name: shape for name, shape in experts.items()}

    def vectors(self, hidden: int) -> VectorShapes:
        """All its other weights, but for the experts' matrices."""
        after = dict.fromkeys(("attention_out_norm", "mlp_out_norm"), self.output_norms * hidden)
        own = sized(attention_norm=hidden, mlp_norm=hidden, residual_scale=int(self.scaled), **after)
        return own | self.mixer.vectors(hidden) | self.ffn.vectors(hidden)


@dataclass(frozen=True)
class ModelSpec:
    hidden: int
    layers: tuple[LayerSpec, ...]
    vocab: int
    max_positions: int
    rms_eps: float  # Of the final norm.
    dtype: Dtype = "bfloat16"
    tied: bool = False
    layer_format: Format | None = None  # Of attention's and a dense MLP's matrices, or most. None is unquantised.
    head_format: Format | None = None
    names: TensorNames = LLAMA_NAMES
    widened_from: str | None = None  # What quantised weights are stored as, where the kernel has no such format.
    embedding_scale: float = 1.0  # It is rounded to the embedding's dtype first.
    softcap: float | None = None  # Logits become softcap * tanh(logit / softcap).
    kv_format: Literal["fp8"] | None = None  # Of the KV cache. None is 16 bits. `model.kv.with_kv` sets it.
    rewind: int = 4096  # Positions that a windowed layer keeps beyond its window, so that its cache can be cut back.
    lanes: Lanes | None = None  # The layers' specs then hold all lanes' matrices, joined.
    stored_as: str | None = None  # What a file calls its mix of formats, such as Q4_K_M.
    partly_widened: str | None = None  # The matrices that are widened, where the others stay as they are stored.

    def __post_init__(self) -> None:
        nets = {kind.mixer for kind in self.kinds if isinstance(kind.mixer, DeltaNet)}
        if len(nets) > 1 or len({kind.experts for kind in self.kinds} - {None}) > 1:
            raise ValueError("layers share one shape of expert, and one of delta net")

    @cached_property
    def kinds(self) -> tuple[LayerSpec, ...]:
        """In order of first use."""
        return tuple(dict.fromkeys(layer.kind for layer in dict.fromkeys(self.layers)))

    @cached_property
    def attention(self) -> Attention:
        """What all attention layers share, which is everything but the window. Only for a model where they do."""
        (shared,) = {kind.mixer for kind in self.kinds if isinstance(kind.mixer, Attention)}
        return shared

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """In order of first use."""
        return tuple(dict.fromkeys(kind.rope for kind in self.kinds if kind.rope))

    def is_long(self, length: int) -> bool:
        """Whether a text of this length takes LongRoPE's other frequencies, and so shares no keys with a short one."""
        return any(rope.is_long(length) for rope in self.ropes)

    @property
    def fp32_norms(self) -> bool:
        """Whether norm weights come in FP32, since 16 bits can't hold the stored ones plus 1."""
        return self.names.zero_centred_norms

    @cached_property
    def cached_values(self) -> int:
        """That each position adds to the KV cache."""
        return sum(layer.mixer.cached_values for layer in self.layers)

    @cached_property
    def state_values(self) -> int:
        """Of one conversation's recurrent state, which is FP32."""
        return sum(layer.mixer.state_values for layer in self.layers)

    @property
    def experts(self) -> Experts | None:
        """Those of every routed layer."""
        return next((kind.experts for kind in self.kinds if kind.experts), None)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(layer.mixer.window for layer in self.layers)

    @property
    def format(self) -> Format | None:
        """What the weights go by: a model with quantised experts may have unquantised attention."""
        return self.layer_format or (self.experts.format if self.experts else None)

    def format_of(self, matrix: str) -> Format | None:
        """For one of `LayerSpec.all_matrices`, unless its layer says otherwise: see `bands`."""
        if matrix.startswith(OF_EXPERTS):
            return self.experts.format if self.experts else None
        return None if matrix in NEVER_QUANTISED else self.layer_format

    def formats_of(self, layer: LayerSpec, matrix: str) -> Formats:
        usual = self.format_of(matrix)
        return dict(layer.formats).get(matrix, (usual,)) if usual else (None,)

    def bands(self, layer: LayerSpec, matrix: str) -> list[tuple[int, Format | None]]:
        """The runs of a matrix's rows that have one format: each one's length, and that format."""
        formats = self.formats_of(layer, matrix)
        rows = layer.qkv_parts if len(formats) > 1 else layer.all_matrices(self.hidden)[matrix][:1]
        parts = (part for part in zip(rows, formats, strict=True) if part[0])
        return [(sum(rows for rows, _ in run), format) for format, run in groupby(parts, lambda part: part[1])]

    def with_formats(self, formats: Sequence[Mapping[str, Formats]]) -> Self:
        """For each layer, those of its matrices. One that is left out is unquantised."""
        counts: dict[bool, Counter[Format]] = {False: Counter(), True: Counter()}
        for own in formats:
            for name, each in own.items():
                counts[name.startswith(OF_EXPERTS)].update(filter(None, each))
        dense, routed = (max(counts[key], key=counts[key].__getitem__, default=None) for key in (False, True))
        spec, layers = replace(self.with_experts(format=routed), layer_format=dense), []
        for layer, own in zip(spec.layers, formats, strict=True):
            found = ((name, own.get(name, (None,))) for name in layer.all_matrices(self.hidden))
            others = tuple((name, each) for name, each in found if set(each) != {spec.format_of(name)})
            layers.append(replace(layer, formats=others))
        return spec.with_layers(layers)

    def with_attention(self, **changes: Any) -> Self:
        return self.with_layers(layer.with_attention(**changes) for layer in self.layers)

    def with_windows(self, windows: Iterable[int]) -> Self:
        pairs = zip(self.layers, windows, strict=True)
        return self.with_layers(layer.with_attention(window=window) for layer, window in pairs)

    def with_ffns(self, ffns: Iterable[Mlp]) -> Self:
        return self.with_layers(replace(layer, ffn=ffn) for layer, ffn in zip(self.layers, ffns, strict=True))

    def with_experts(self, **changes: Any) -> Self:
        return self.with_ffns(replace(layer.ffn, **changes) if layer.experts else layer.ffn for layer in self.layers)

    def with_layers(self, layers: Iterable[LayerSpec]) -> Self:
        return replace(self, layers=tuple(layers))

    @property
    def parameters_per_layer(self) -> int:
        """What a token reads of the average layer's matrices; norms and biases add less than 0.1%."""
        return (self.parameters_per_token - self.vocab * self.hidden) // len(self.layers)

    @property
    def parameters_per_token(self) -> int:
        """What one decode step reads: the LM head and the active experts, but only one row of the embedding table."""
        return sum(values for values, _ in self._active_matrices)

    def weight_bytes_per_token(self, value_bytes: int = 2) -> int:
        """`parameters_per_token` in bytes, as the kernel holds them. An unquantised value takes `value_bytes`."""
        return sum(matrix_bytes(*part, value_bytes) for part in self._active_matrices)

    @property
    def parameters(self) -> int:
        return sum(values for values, _ in self._held_matrices) + (not self.tied) * self.vocab * self.hidden

    @property
    def weight_bytes(self) -> int:
        """Of the whole model as the kernel holds it, which keeps the embedding apart from even a tied LM head."""
        return sum(matrix_bytes(*part) for part in self._held_matrices) + 2 * self.vocab * self.hidden

    @cached_property
    def _active_matrices(self) -> list[tuple[int, Format | None]]:
        return list(self._matrices(active=True))

    @cached_property
    def _held_matrices(self) -> list[tuple[int, Format | None]]:
        return list(self._matrices(active=False))

    def _matrices(self, active: bool) -> Iterator[tuple[int, Format | None]]:
        """Counts of values, with their format."""
        yield self.vocab * self.hidden, self.head_format
        for layer, count in Counter(self.layers).items():
            experts = (layer.experts.active if active else layer.experts.count) if layer.experts else 0
            for name, (_, columns) in layer.all_matrices(self.hidden).items():
                copies = count * (experts if name.startswith(OF_EXPERTS) else 1)
                yield from ((copies * rows * columns, format) for rows, format in self.bands(layer, name))

    def kv_values_per_token(self, position: int) -> int:
        """Cached keys and values that a decode step at `position` reads."""
        mixers = (layer.mixer for layer in self.layers)
        return sum(min(position + 1, mixer.window or position + 1) * mixer.cached_values for mixer in mixers)
