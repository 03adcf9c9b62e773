"""Declares a plan's layers to the kernel as C++ types. kernels/config.example.cuh shows the result."""

from collections.abc import Iterable, Mapping

from ...model.spec import CLAMPED_GATE_SLOPE
from .plan import Plan
from .shapes import LayerKind, Matrix

_TEMPLATES = {"gate_up": "GateUpMatrix", "router": "RouterMatrix"}
_INPUT_EXPONENT = 64  # See kernels/pipeline/matrix.cuh.


def constant(name: str, value: float) -> str:
    identifier = "k" + _camel(name)
    if isinstance(value, bool):
        return f"constexpr bool {identifier} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr int {identifier} = {value};"
    return f"constexpr float {identifier} = {value!r}f;"


def declare(plan: Plan) -> list[str]:
    spec, mixed = plan.spec, len(plan.kinds) > 1
    formats = {
        spec.format,
        spec.head_format,
        plan.routed_kind.mlp["down"].format,
        plan.draft_kind.format if plan.drafter else None,
    }
    lines = ['#include "formats/half.cuh"', f"using Half = {'F16' if plan.dtype == 'float16' else 'Bf16'};"]
    lines += [f'#include "formats/{format}.cuh"' for format in sorted(filter(None, formats))]
    lines += ['#include "pipeline/matrix.cuh"', "struct Drafter;"]

    exponent = _exponent(plan, bool(spec.format or spec.head_format))
    place = {"drafts": False, "sliding": any(spec.windows), "window": 0, "count_arrivals": plan.tuning.count_arrivals}
    lines += _mixer("TargetMixer", plan.kinds[0], exponent, place)
    for index, kind in enumerate(plan.kinds):
        lines += _ffn(f"Ffn{index}", kind, exponent, 8 * (index + 1) if mixed else 0)
        types = {"Mixer": "TargetMixer", "Ffn": f"Ffn{index}", "Stream": _stream(kind.stream, kind)}
        lines += _struct(f"Layer{index}", {"index": index, "count": plan.schedule.count(index)}, types)

    indices, columns = range(len(plan.kinds)), len(plan.schedule) + 1 if mixed else 1
    before = [[plan.schedule[:layer].count(index) for layer in range(columns)] for index in indices]
    table = ", ".join("{" + ", ".join(map(str, counts)) + "}" for counts in before)
    lines += [
        f"using Kinds = Types<{', '.join(f'Layer{index}' for index in indices)}>;",
        f"using RoutedKind = Layer{plan.kinds.index(plan.routed_kind)};",
        f"using Head = {_matrix('head', plan.head, exponent)};",
        f"__constant__ const u16 kLayersBefore[][{columns}] = {{{table}}};",
    ]
    return lines + _drafter(plan)


def _drafter(plan: Plan) -> list[str]:
    if not (spec := plan.drafter):
        return []
    kind, matrices = plan.draft_kind, plan.draft_matrices
    exponent = _exponent(plan, bool(kind.format))
    place = {"drafts": True, "sliding": False, "window": spec.layer.attention.window, "count_arrivals": False}
    constants = {
        "taps": len(spec.taps),
        "norm_each_tap": spec.tap_norm == "each",
        "norm_all_taps": spec.tap_norm == "joint",
        **{name: getattr(spec, name) for name in ("norm_before_residual", "feed_normed", "head_norm")},
    }
    names = [name.removesuffix("_embedding") for name in matrices if not name.startswith("fc")]
    types = {
        "Mixer": "DraftMixer",
        "Ffn": "DraftFfn",
        "Fc": _matrix("fc", matrices["fc0"], exponent),
        "Head": _matrix("head", matrices["head"], exponent),
        "Fusion": f"Matrices<{', '.join(['Fc'] * len(spec.taps))}>",
        "Pass": _stream(names, kind),
        "Tapped": f"Numbers<{', '.join(map(str, spec.taps))}>",
    }
    return [
        *_mixer("DraftMixer", kind, exponent, place, Model="Drafter"),
        *_ffn("DraftFfn", kind, exponent, 0),
        *_struct("Drafter", constants, types),
    ]


def _mixer(name: str, kind: LayerKind, exponent: int, place: Mapping[str, float], **types: str) -> list[str]:
    mixer = kind.spec.attention
    own = ("heads", "kv_heads", "head_dim", "qkv_bias", "out_bias", "qk_norm", "sinks")
    constants = {
        **{field: getattr(mixer, field) for field in own},
        **{field: getattr(kind, field) for field in ("group_heads", "bundle_nodes", "short_splits", "long_splits")},
        "score_scale": mixer.head_dim**-0.5,
        "rms_eps": float(kind.spec.rms_eps),
        **place,
    }
    matrices = {part: matrix for part, matrix in kind.stream.items() if not _in_ffn(part, kind)}
    return _struct(name, constants, _matrices(matrices, exponent) | types)


def _ffn(name: str, kind: LayerKind, exponent: int, tag_shift: int) -> list[str]:
    ffn, experts = kind.spec.ffn, kind.spec.experts
    constants = {
        "routed": experts is not None,
        "experts": kind.experts,
        "active": kind.active,
        "renormalise": bool(experts and experts.renormalise),
        "router_bias": bool(experts and experts.router_bias),
        "bias": ffn.bias,
        "clamped": ffn.gate_limit is not None,
        "gate_limit": float(ffn.gate_limit or 0),
        "gate_slope": 1.0 if ffn.gate_limit is None else CLAMPED_GATE_SLOPE,
        "rms_eps": float(kind.spec.rms_eps),
        "tag_shift": tag_shift,
    }
    return _struct(name, constants, _matrices(kind.mlp | {"router": kind.router}, exponent))


def _exponent(plan: Plan, quantised: bool) -> int:
    return _INPUT_EXPONENT if quantised and plan.dtype != "float16" else 0


def _in_ffn(matrix: str, kind: LayerKind) -> bool:
    return matrix in kind.mlp or matrix == "router"


def _stream(names: Iterable[str], kind: LayerKind) -> str:
    owners = (
        ("" if name == "head" else "Ffn::" if _in_ffn(name, kind) else "Mixer::") + _camel(name) for name in names
    )
    return f"Matrices<{', '.join(owners)}>"


def _matrices(matrices: Mapping[str, Matrix], exponent: int) -> dict[str, str]:
    return {_camel(name): _matrix(name, matrix, exponent) for name, matrix in matrices.items()}


def _matrix(name: str, matrix: Matrix, exponent: int) -> str:
    format = (matrix.format or "dense").title()
    return f"{_TEMPLATES.get(name, 'Matrix')}<{format}, {matrix.rows}, {matrix.columns}, {exponent}>"


def _struct(name: str, constants: Mapping[str, float], types: Mapping[str, str]) -> list[str]:
    members = [f"static {constant(*item)}" for item in constants.items()]
    members += [f"using {alias} = {declared};" for alias, declared in types.items()]
    return [f"struct {name} {{", *(f"  {member}" for member in members), "};"]


def _camel(name: str) -> str:
    return name.title().replace("_", "")
