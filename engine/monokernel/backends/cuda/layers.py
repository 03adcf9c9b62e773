"""Each kind of FFN, and of layer, as the kernel holds it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import pi, sqrt

from ...model.spec import CLAMPED_GATE_SLOPE, NEVER_QUANTISED, Experts, LayerSpec, Mlp, SigmoidRouting
from .mixers import AnyMixer, Constants, mixer_kind
from .shapes import Grid, Matrix, Vector, round_up

_GELU_SLOPE = 2 * sqrt(2 / pi)  # Its tanh, as a sigmoid.


@dataclass(frozen=True)
class FfnKind:
    spec: Mlp
    rms_eps: float
    output_norm: bool
    scaled: bool
    grid: Grid

    @property
    def routed(self) -> Experts | None:
        return self.spec if isinstance(self.spec, Experts) else None

    @property
    def shared(self) -> "FfnKind | None":
        """A shared expert, as an MLP of its own."""
        width = self.routed.shared if self.routed else 0
        return replace(self, spec=Mlp(width, activation=self.spec.activation)) if width else None

    @property
    def intermediate(self) -> int:
        return round_up(self.spec.intermediate, self.grid.tile_k)

    @property
    def experts(self) -> int:
        """A dense MLP counts as one, which is always `active`."""
        return self.routed.count if self.routed else 1

    @property
    def active(self) -> int:
        return self.routed.active if self.routed else 1

    @property
    def shared_gate(self) -> bool:
        return bool(self.routed and self.routed.shared_gate)

    @property
    def apart(self) -> bool:
        return bool(self.routed and self.routed.apart)

    @property
    def router(self) -> Matrix:
        """Padded, so that every block has a row."""
        return Matrix(max(self.experts + self.shared_gate, self.grid.blocks), self.grid.hidden, None)

    @cached_property
    def mlp(self) -> dict[str, Matrix]:
        """The MLP's matrices, or one expert's."""
        format = self.routed.format if self.routed else self.grid.format
        shapes = replace(self.spec, intermediate=self.intermediate).matrices(self.grid.hidden)
        return {name: Matrix(*shape, format, 4 if name == "gate_up" else 1) for name, shape in shapes.items()}

    @property
    def matrices(self) -> dict[str, Matrix]:
        """Those that every token reads."""
        return {"router": self.router, **(self.shared.mlp if self.shared else {})} if self.routed else self.mlp

    @property
    def vectors(self) -> dict[str, Vector]:
        """Biases that the model lacks are zero, and never read."""
        hidden, each = self.grid.hidden, self.experts if self.spec.bias else 1
        norm, by_expert = self.grid.norm(hidden), (round_up(self.router.rows, 64),)
        vectors = {
            "mlp_norm": norm,
            "gate_up_bias": Vector((each, 2 * self.intermediate)),
            "down_bias": Vector((each, hidden)),
            "router_bias": Vector(by_expert),
        }
        if self.routed and self.routed.sigmoid:
            vectors["choice_bias"] = Vector(by_expert, fp32=True)
        if self.apart:
            vectors |= {"router_norm": Vector((hidden,), fp32=True), "expert_scales": Vector(by_expert)}
            vectors |= dict.fromkeys(("experts_norm", "experts_out_norm", "shared_out_norm"), norm)
        if self.output_norm:
            vectors["mlp_out_norm"] = norm
        return vectors | ({"residual_scale": Vector((64,))} if self.scaled else {})

    @property
    def constants(self) -> Constants:
        ffn, routed, gelu = self.spec, self.routed, self.spec.activation == "gelu"
        routing = (routed.sigmoid if routed else None) or SigmoidRouting()
        return {
            "routed": routed is not None,
            **{name: getattr(self, name) for name in ("experts", "active", "shared_gate", "apart", "scaled")},
            "scores": self.router.rows if routed else 1,
            "renormalise": bool(routed and routed.renormalise),
            "router_bias": bool(routed and routed.router_bias),
            "sigmoid": bool(routed and routed.sigmoid),
            "routed_scale": float(routing.scale),
            "groups": routing.groups,
            "active_groups": routing.active_groups,
            "shared": self.shared is not None,
            "bias": ffn.bias,
            "gelu": gelu,
            "clamped": ffn.gate_limit is not None,
            "gate_limit": float(ffn.gate_limit or 0),
            "gate_slope": _GELU_SLOPE if gelu else 1.0 if ffn.gate_limit is None else CLAMPED_GATE_SLOPE,
            "rms_eps": float(self.rms_eps),
        }

    @property
    def experts_bytes(self) -> int:
        each = sum(matrix.packed_bytes(self.grid.blocks) for matrix in self.mlp.values())
        return self.experts * each if self.routed else 0

    @property
    def mailbox_bytes(self) -> int:
        own = 2 * self.active * self.intermediate + 4 * self.router.rows + 256
        return own + (self.shared.mailbox_bytes if self.shared else 0)


@dataclass(frozen=True)
class LayerKind:
    spec: LayerSpec
    grid: Grid

    @cached_property
    def mixer(self) -> AnyMixer:
        return mixer_kind(self.spec, self.grid)

    @cached_property
    def ffn(self) -> FfnKind:
        return FfnKind(self.spec.ffn, self.spec.rms_eps, self.spec.output_norms, self.spec.scaled, self.grid)

    @cached_property
    def stream(self) -> dict[str, Matrix]:
        """`LayerSpec.matrices`, padded."""
        padded = self.mixer.matrices | self.ffn.matrices
        return {name: padded[name] for name in self.spec.matrices(self.grid.hidden)}

    def shapes(self, quantisable: bool) -> dict[str, tuple[int, int]]:
        return {name: each.shape for name, each in self.stream.items() if (name not in NEVER_QUANTISED) == quantisable}

    @property
    def packed_bytes(self) -> int:
        """With its experts."""
        return sum(matrix.packed_bytes(self.grid.blocks) for matrix in self.stream.values()) + self.ffn.experts_bytes

    @property
    def windowed_columns(self) -> int:
        """The longest input that may come in windows in a step of one token."""
        names = ("out", "down") if self.mixer.exchanges_output else ("down",)
        return max((self.stream[name].columns for name in names if name in self.stream), default=0)
