"""Declares a plan's layers to the kernel as C++ types. kernels/config.example.cuh shows the result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ...model.spec import OF_EXPERTS
from ...reference.cache import PositionShape, position_shape
from .cache_layout import declare_cache, stack_constants
from .layers import FfnKind, LayerKind
from .mixers import AnyMixer
from .plan import Plan
from .rope import RopeLayout
from .shapes import Matrix, Vectors, halves_of
from .streams import Part, Slot, Streams

_TEMPLATES = {"gate_up": "GateUpMatrix", "router": "RouterMatrix"}
_OWN_HEADERS = ("fp8", "int4", "mxfp4")
_INPUT_EXPONENT = 64  # See kernels/pipeline/matrix.cuh.
_SPLIT_TAG_BITS = 10  # Of Schedule::tags, for each mixer.
_Constants = Mapping[str, float]
_Declare = Callable[[str, Matrix], str]  # The type of a part's matrix, by its name in `Streams.matrices`.


def constant(name: str, value: float) -> str:
    identifier = "k" + _camel(name)
    if isinstance(value, bool):
        return f"constexpr bool {identifier} = {str(value).lower()};"
    if isinstance(value, int):
        return f"constexpr int {identifier} = {value};"
    return f"constexpr float {identifier} = {value!r}f;"


def declare(plan: Plan) -> list[str]:
    spec = plan.spec
    streams = Streams(plan)
    formats = {format for slot in streams.slots.values() for format in slot.formats}
    formats |= {spec.head_format, plan.draft_kind.grid.format if plan.drafter else None}
    headers = {format if format in _OWN_HEADERS else "blocks" for format in formats if format}
    lines = ['#include "formats/half.cuh"', f"using Half = {'F16' if plan.dtype == 'float16' else 'Bf16'};"]
    lines += [f'#include "formats/{header}.cuh"' for header in sorted(headers)]
    lines += ['#include "pipeline/matrix.cuh"', constant("mixed_formats", streams.mixed)]
    if streams.mixed:
        table = streams.band_table
        lines.append(
            f"[[maybe_unused]] __constant__ const u32 kBands[][{len(table[0])}] = {_listed(map(_listed, table))};"
        )
        lines.append('#include "pipeline/mixed.cuh"')
    lines += [f"using Norm = {_value_type(spec.fp32_norms)};", "struct Drafter;"]
    exponent = _exponent(plan, bool(spec.format or spec.head_format))
    lines += _target(plan, streams, exponent)
    lines.append(f"using Head = {_matrix('head', plan.head, exponent)};")
    lines.append(f"[[maybe_unused]] __constant__ const int kRopeStarts[] = {_listed(RopeLayout(spec).kernel_starts)};")
    return lines + declare_cache(spec) + _drafter(plan)


def _target(plan: Plan, streams: Streams, exponent: int) -> list[str]:
    layers, lines = [plan.kinds[index] for index in plan.schedule], []
    before: list[list[int]] = []
    tag_shifts = iter(range(8, 32, 8))

    def place(uses: Sequence[bool], tagged: bool = True) -> dict[str, float]:
        """A row of kLayersBefore, and a byte of State::tags unless every layer has it."""
        before.append([sum(uses[:layer]) for layer in range(len(uses) + 1)])
        tags = {"tag_shift": 0 if all(uses) else next(tag_shifts)} if tagged else {}
        return {"index": len(before) - 1, "count": sum(uses), **tags}

    def in_layers(part: Part) -> _Declare:
        return lambda name, matrix: _slot(name, matrix, streams.slots[part, name], exponent)

    # The kinds come first, so that their rows are their places in Kinds too.
    places = [place([layer == kind for layer in layers], tagged=False) for kind in plan.kinds]
    shapes = list(map(position_shape, plan.spec.layers))
    stacks: dict[PositionShape | None, dict[str, float]] = {
        shape: place([each == shape for each in shapes], tagged=False) | own
        for shape, own in stack_constants(plan.spec).items()
    }

    caching: dict[PositionShape, str] = {}
    for index, mixer in enumerate(plan.mixers):
        own = place([layer.mixer == mixer for layer in layers]) | {"split_shift": _SPLIT_TAG_BITS * index}
        own |= {"drafts": False, "sliding": any(plan.spec.windows), "window": 0}
        counts = plan.tuning.count_arrivals and (plan.step_tokens == 1 or plan.tuning.multi_count_arrivals)
        own |= {"count_arrivals": counts}
        cached_shape = shapes[[layer.mixer for layer in layers].index(mixer)]
        lines += _mixer(f"Mixer{index}", mixer, in_layers(mixer), own, stacks.get(cached_shape))
        caching |= {cached_shape: f"Mixer{index}"} if cached_shape else {}
    for index, ffn in enumerate(plan.ffns):
        own = place([layer.ffn == ffn for layer in layers]) | {"vectors_at": plan.mixer_vector_values}
        lines += _ffn(f"Ffn{index}", ffn, in_layers(ffn), own)
    for index, kind in enumerate(plan.kinds):
        types = {"Mixer": f"Mixer{plan.mixers.index(kind.mixer)}", "Ffn": f"Ffn{plan.ffns.index(kind.ffn)}"}
        lines += _struct(f"Layer{index}", places[index], types | {"Stream": _stream(kind.stream, kind)})

    mixers = {f"Mixer{index}": mixer for index, mixer in enumerate(plan.mixers)}
    ffns = {f"Ffn{index}": ffn for index, ffn in enumerate(plan.ffns)}
    table = before if len(plan.kinds) > 1 else [[0]]  # A model of one kind never reads it.
    return [
        *lines,
        f"using Kinds = {_types(f'Layer{index}' for index in range(len(plan.kinds)))};",
        f"using Mixers = {_types(mixers)};",
        f"using CachingMixers = {_types(caching.values())};  // One for each stack in a sequence's cache.",
        f"using Ffns = {_types(ffns)};",
        f"using WithActivations = {_types(_with_activations(mixers, ffns))};",
        "using TargetMixer = Mixer0;  // Stands for any, where only what they all share matters.",
        f"using Experts = Ffn{plan.ffns.index(plan.routed_ffn)};  // A dense MLP counts as its only expert.",
        f"[[maybe_unused]] __constant__ const u16 kLayersBefore[][{len(table[0])}] = {_listed(map(_listed, table))};",
    ]


def _drafter(plan: Plan) -> list[str]:
    if not (spec := plan.drafter):
        return []
    kind, matrices = plan.draft_kind, plan.draft_matrices
    exponent = _exponent(plan, bool(kind.grid.format))
    alone = partial(_matrix, exponent=exponent)
    everywhere = {"index": 0, "count": len(plan.schedule), "tag_shift": 0}  # Its stages are all told layer 0.
    own = everywhere | {"split_shift": 0, "drafts": True, "sliding": False, "window": spec.layer.mixer.window}
    own["count_arrivals"] = False
    constants = {
        "taps": len(spec.taps),
        "norm_each_tap": spec.tap_norm == "each",
        "norm_all_taps": spec.tap_norm == "joint",
        **{name: getattr(spec, name) for name in ("norm_before_residual", "feed_normed", "head_norm", "mtp")},
    }
    fused = 0 if spec.mtp else len(spec.taps)  # Matrices that only a catch-up reads.
    names = [name.removesuffix("_embedding") for name in matrices][fused:]
    types = {
        "Mixer": "DraftMixer",
        "Ffn": "DraftFfn",
        "Fc": _matrix("fc", next(iter(matrices.values())), exponent),
        "Head": _matrix("head", matrices["head"], exponent),
        "Fusion": f"Matrices<{', '.join(['Fc'] * fused)}>",
        "Pass": _stream(names, kind),
        "WithActivations": _types(_with_activations({"Mixer": kind.mixer}, {"Ffn": kind.ffn})),
        "Tapped": f"Numbers<{', '.join(map(str, spec.taps))}>",
    }
    return [
        *_mixer("DraftMixer", kind.mixer, alone, own, everywhere | {"values_before": 0}, Model="Drafter"),
        *_ffn("DraftFfn", kind.ffn, alone, everywhere | {"vectors_at": halves_of(kind.mixer.vectors)}),
        *_struct("Drafter", constants, types),
    ]


def _with_activations(mixers: Mapping[str, AnyMixer], ffns: Mapping[str, FfnKind]) -> list[str]:
    """The types that have FfnBuffers, of kernels/comm/buffers.cuh."""
    outputs = [f"{name}::Output" for name, mixer in mixers.items() if mixer.exchanges_output]
    return [*outputs, *ffns, *(f"{name}::SharedExpert" for name, ffn in ffns.items() if ffn.shared)]


def _mixer(
    name: str, mixer: AnyMixer, declared: _Declare, place: _Constants, stack: _Constants | None, **types: str
) -> list[str]:
    types = {"Norm": _value_type(mixer.grid.fp32_norms), **_matrices(mixer.matrices, declared), **types}
    output = _struct("Output", {"active": 1, "scores": 1, "tag_shift": place["tag_shift"]}, {"Down": "Out"})
    nested = [
        *_vectors(mixer.vectors),
        *output * mixer.exchanges_output,
        *(_struct("Stack", stack, {}) if stack else ()),
    ]
    return _struct(name, {**mixer.constants, **place}, types, nested)


def _ffn(name: str, ffn: FfnKind, declared: _Declare, place: _Constants) -> list[str]:
    nested = _vectors(ffn.vectors)
    if shared := ffn.shared:
        constants = {**shared.constants, "tag_shift": place["tag_shift"]}
        nested += _struct("SharedExpert", constants, _matrices(shared.mlp, declared))
    router = {"router": ffn.router} if ffn.routed else {}
    types = _matrices(ffn.mlp, declared, OF_EXPERTS * bool(ffn.routed)) | _matrices(router, declared)
    return _struct(name, {**ffn.constants, **place}, types, nested)


def _vectors(vectors: Vectors) -> list[str]:
    members = (
        f"  {_value_type(vector.fp32)} {name}{''.join(f'[{size}]' for size in vector.shape)};"
        for name, vector in vectors.items()
    )
    return ["struct Vectors {", *members, "};"]


def _value_type(fp32: bool) -> str:
    return "float" if fp32 else "u16"


def _exponent(plan: Plan, quantised: bool) -> int:
    return _INPUT_EXPONENT if quantised and plan.dtype != "float16" else 0


def _stream(names: Iterable[str], kind: LayerKind) -> str:
    owners = dict.fromkeys(kind.ffn.mlp, "Ffn::SharedExpert::" if kind.ffn.routed else "Ffn::")
    owners |= {"router": "Ffn::", "head": "", "fc": ""}
    return f"Matrices<{', '.join(owners.get(name, 'Mixer::') + _camel(name) for name in names)}>"


def _matrices(matrices: Mapping[str, Matrix], declared: _Declare, prefix: str = "") -> dict[str, str]:
    return {_camel(name): declared(prefix + name, matrix) for name, matrix in matrices.items()}


def _slot(name: str, matrix: Matrix, slot: Slot, exponent: int) -> str:
    plain = "WideDense" if len(slot.formats) > 1 else "Dense"
    each = [_matrix(name, replace(matrix, format=format), exponent, plain) for format in slot.formats]
    return f"MixedMatrix<{slot.column}, {slot.most_bands}, {', '.join(each)}>" if len(each) > 1 else each[0]


def _matrix(name: str, matrix: Matrix, exponent: int, plain: str = "Dense") -> str:
    format, heads = _camel(matrix.format) if matrix.format else plain, matrix.heads
    if heads:
        sizes = f"{heads}, {matrix.rows // heads}, {matrix.columns}"
        return f"BlockDiagonalMatrix<{format}, {sizes}, {exponent}, {matrix.run}>"
    template = _TEMPLATES.get(name.removeprefix(OF_EXPERTS), "Matrix")
    return f"{template}<{format}, {matrix.rows}, {matrix.columns}, {exponent}>"


def _struct(name: str, constants: _Constants, types: Mapping[str, str], nested: Sequence[str] = ()) -> list[str]:
    members = [f"static {constant(*item)}" for item in constants.items()]
    members += [f"using {alias} = {declared};" for alias, declared in types.items()]
    return [f"struct {name} {{", *(f"  {member}" for member in (*members, *nested)), "};"]


def _types(names: Iterable[str]) -> str:
    return f"Types<{', '.join(names)}>"


def _listed(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _camel(name: str) -> str:
    return name.title().replace("_", "")
