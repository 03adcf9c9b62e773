"""quantization_config -> Scheme. What we can't run is refused here by name, before any weights are downloaded."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..errors import ModelError
from .config import MOST_INTEGER, Config
from .formats import ENCODINGS, GROUP, MX_GROUP, SUPER_BLOCK, Format, needs_bfloat16
from .mixers import Attention, DeltaNet
from .module_patterns import matches
from .spec import NEVER_QUANTISED, OF_EXPERTS, Formats, ModelSpec

EXEMPTING_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore")  # Each lists names or patterns of modules.
GGUF_TYPE = "gguf_type"  # In the config that is made for a GGUF file: what its quantised tensors go by,
GGUF_FORMATS = "gguf_formats"  # and the formats that the kernel holds them in, unless they are all widened.
_Modules = dict[str, list[str]]  # Of a layer: those that make each matrix.
_PACKED_KINDS: dict[str | None, str] = {
    "float-quantized": "float8",
    "naive-quantized": "float8",
    "pack-quantized": "int4",
    "nvfp4-pack-quantized": "float4",
}


@dataclass(frozen=True)
class Scheme:
    """How a published checkpoint stores each projection."""

    name: str
    layout: Literal["fp8", "awq", "gptq", "gptq_v2", "packed", "packed_symmetric", "mxfp4", "nvfp4", "nvfp4_packed"]
    rows: int | None = 1  # That share a scale. None is all of them.
    columns: int | None = None

    def format_for(self, columns: int) -> Format | None:
        """The kernel's format that holds a projection of this width, if one does. Otherwise it is widened."""
        if self.layout == "mxfp4":
            return "mxfp4"
        if self.layout in ("nvfp4", "nvfp4_packed"):
            return None if columns % GROUP else "nvfp4_short" if columns % SUPER_BLOCK else "nvfp4"
        formats: tuple[Format, ...] = ("fp8",) if self.layout == "fp8" else ("int4", "int4_g32")
        return next((each for each in formats if (self.columns or GROUP) % ENCODINGS[each].group == 0), None)


MODELOPT_NVFP4 = Scheme("NVFP4", "nvfp4", columns=16)


def read_scheme(config: Config) -> Scheme | None:
    """None for an unquantised model."""
    if config.get("quantization"):
        raise _refusal(config, "MLX quantisation")
    if not config.get("quantization_config"):
        if config.get("compression_config"):
            raise _refusal(config, "the compression_config of early compressed-tensors releases")
        return None
    settings = config.section("quantization_config")
    method = _word(settings, "quant_method", "modelopt" if settings.get("quant_algo") else None)
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        raise _refusal(settings, "bitsandbytes quantisation")
    if method is None or method not in _METHODS:
        raise settings.wrong("quant_method", f"a supported method: {', '.join(_METHODS)}")
    return _METHODS[method](settings)


def as_stored(spec: ModelSpec, config: Config, scheme: Scheme | None) -> ModelSpec:
    """With the formats that its checkpoint holds it in, or else with the name of what it is widened from."""
    settings = config.section("quantization_config")
    if config.get(GGUF_TYPE) is not None:
        return as_in_gguf(spec, config)
    if scheme is None:
        return spec
    if (scheme.layout == "mxfp4") != (config.get("model_type") == "gpt_oss"):
        wanted = "another method: mxfp4 is read only for gpt_oss" if scheme.layout == "mxfp4" else "mxfp4 for gpt_oss"
        raise settings.wrong("quant_method", wanted)
    modules = [_modules(spec, index) for index in range(len(spec.layers))]
    if scheme.layout != "mxfp4":
        return in_formats(spec, _formats(spec, scheme, modules, _exempted(settings, modules)), scheme.name)
    experts = [{name: own for name, own in layer.items() if name.startswith(OF_EXPERTS)} for layer in modules]
    if skipped := next(iter(_exempted(settings, experts).values()), None):
        raise _refusal(settings, f"mixed layers in MXFP4 ({skipped} is left unquantised)")
    for key in ("hidden_size", "intermediate_size"):
        if config.integer(key) % MX_GROUP:
            raise config.wrong(key, f"a multiple of {MX_GROUP} for MXFP4")
    return replace(spec.with_experts(format="mxfp4"), dtype="bfloat16")


def in_formats(spec: ModelSpec, formats: Sequence[Mapping[str, Formats]], name: str) -> ModelSpec:
    """If the kernel holds no matrix as it is stored, the model is widened from `name`."""
    held = replace(spec.with_formats(formats), head_format=None)
    dtype = "bfloat16" if needs_bfloat16(held.format) else spec.dtype
    return replace(held, dtype=dtype, widened_from=None if held.format else name)


def as_in_gguf(spec: ModelSpec, config: Config) -> ModelSpec:
    name, held = str(config.get(GGUF_TYPE))[:20], config.section(GGUF_FORMATS)
    if not held.values:
        return replace(spec, widened_from=name)
    try:
        layers = [{matrix: tuple(map(_format, own)) for matrix, own in each.items()} for each in held.get("layers")]
        spec = replace(in_formats(spec, layers, name), head_format=_format(held.get("head")), stored_as=name)
        spec.weight_bytes_per_token()  # Each matrix has one format, or one for each part.
    except (AttributeError, KeyError, TypeError, ValueError):
        raise config.wrong(GGUF_FORMATS, "left out: it is made from a GGUF file's header") from None
    return replace(spec, partly_widened=str(held.get("widened", ""))[:200] or None)


def _format(name: Any) -> Format | None:
    return None if name is None else {format: format for format in ENCODINGS}[name]


def _formats(
    spec: ModelSpec, scheme: Scheme, modules: Sequence[_Modules], plain: Container[str]
) -> list[dict[str, Formats]]:
    layers = []
    for layer, own in zip(spec.layers, modules, strict=True):
        formats = {name: scheme.format_for(shape[1]) for name, shape in layer.all_matrices(spec.hidden).items()}
        stored = {name: [None if module in plain else formats[name] for module in each] for name, each in own.items()}
        layers.append({name: layer.stacked(name, each) for name, each in stored.items()})
    return layers


def _exempted(settings: Config, layers: Sequence[_Modules]) -> dict[str, str]:
    """The modules that the settings leave unquantised, and what they call each."""
    modules = list(dict.fromkeys(module for layer in layers for own in layer.values() for module in own))
    found = {module: named for key in EXEMPTING_KEYS for module, named in matches(_names(settings, key), modules)}
    if (listed := settings.get("modules_in_block_to_quantize")) is None:
        return found
    text, in_block = str(listed), {module: module.split(".", 3)[3] for module in modules}
    unlisted = {name for name in set(in_block.values()) if name not in text}
    return found | {module: name for module, name in in_block.items() if name in unlisted}


def _modules(spec: ModelSpec, index: int) -> _Modules:
    """Expert 0 stands for all of a layer's, and the output projection for a mixer that is not plain attention."""
    names, layer = spec.names, spec.layers[index]
    out = ["linear_attn.out_proj" if isinstance(layer.mixer, DeltaNet) else names.out]
    found = {name: out for name in layer.mixer.matrices(spec.hidden) if name not in NEVER_QUANTISED}
    if isinstance(layer.mixer, Attention):
        found["qkv"] = list(names.qkv[: 3 - layer.mixer.v_from_k])
    owners = {"": names.shared if layer.experts else names.mlp} if layer.dense else {}
    for prefix, owner in (owners | ({OF_EXPERTS: f"{names.experts}.0"} if layer.experts else {})).items():
        found[f"{prefix}gate_up"] = [f"{owner}.{module}" for module in names.gate_up]
        found[f"{prefix}down"] = [f"{owner}.{names.down}"]
    return {name: [names.in_layer(index, module) for module in own] for name, own in found.items()}


def _fp8(settings: Config) -> Scheme:
    if _word(settings, "fmt", "e4m3") != "e4m3":
        raise settings.wrong("fmt", "e4m3")
    if _word(settings, "expert_dtype", "fp8") != "fp8":
        raise settings.wrong("expert_dtype", "fp8")
    if settings.get("modules_to_convert"):
        raise _refusal(settings, "a quantised embedding (modules_to_convert)")
    if settings.get("weight_block_size") is None:
        return Scheme("FP8", "fp8", rows=None)
    return Scheme("FP8", "fp8", *_block(settings, "weight_block_size"))


def _fbgemm(settings: Config) -> Scheme:
    return Scheme("FBGEMM FP8", "fp8")


def _mxfp4(settings: Config) -> Scheme:
    return Scheme("MXFP4", "mxfp4", columns=MX_GROUP)


def _awq(settings: Config) -> Scheme:
    _four_bits(settings, "AWQ", "w_bit" if "w_bit" in settings.values else "bits")
    for key in ("version", "format", "checkpoint_format"):
        if (packing := _word(settings, key, "gemm")) != "gemm":
            raise _refusal(settings, f"AWQ's {packing} packing (only gemm is read)")
    if _word(settings, "backend") in ("llm-awq", "llm_awq"):
        raise _refusal(settings, "AWQ's llm-awq packing (only gemm is read)")
    if not settings.flag("zero_point", True):
        raise _refusal(settings, "AWQ without zero points")
    columns = _group(settings, "q_group_size" if "q_group_size" in settings.values else "group_size")
    _one_plain_scheme(settings)
    return Scheme("AWQ", "awq", columns=columns)


def _gptq(settings: Config) -> Scheme:
    _four_bits(settings, "GPTQ", "bits")
    packing = _word(settings, "checkpoint_format") or _word(settings, "format", "gptq")
    if settings.get("is_marlin_format"):
        packing = "marlin"
    if packing not in ("gptq", "gptq_v2"):
        raise _refusal(settings, f"GPTQ's {packing} packing (only gptq and gptq_v2 are read)")
    columns = _group(settings, "group_size")
    # With static groups, or one group a row, act-order leaves no trace in the files.
    if settings.flag("desc_act") and columns and not settings.flag("static_groups"):
        raise _refusal(settings, "GPTQ's act-order (desc_act)")
    _one_plain_scheme(settings)
    return Scheme("GPTQ", "gptq_v2" if packing == "gptq_v2" else "gptq", columns=columns)


def _compressed_tensors(settings: Config) -> Scheme:
    packing = _word(settings, "format")
    if packing not in _PACKED_KINDS:
        raise _refusal(settings, f"compressed-tensors' {packing} format")
    if (sparse := _word(settings.section("sparsity_config"), "format", "dense")) != "dense":
        raise _refusal(settings, f"sparse storage ({sparse})")
    if settings.get("transform_config"):
        raise _refusal(settings, "rotated weights (transform_config)")
    groups = settings.section("config_groups")
    if len(groups.values) != 1:
        raise _refusal(settings, f"layers in several formats ({len(groups.values)} config_groups)")
    weights = groups.section(next(iter(groups.values))).section("weights")
    kind = f"{_word(weights, 'type', 'int')}{weights.integer('num_bits', 8)}"
    if kind != _PACKED_KINDS[packing]:
        raise _refusal(settings, f"{kind} weights in compressed-tensors' {packing} format")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _refusal(settings, "act-order by group (actorder)")
    if not (symmetric := weights.flag("symmetric", True)) and kind != "int4":
        raise _refusal(settings, f"FP{kind[-1]} with zero points")
    if kind == "float4":
        return replace(_nvfp4(weights), layout="nvfp4_packed")
    rows, columns = _strategy(weights)
    if kind == "float8":
        return Scheme("compressed-tensors FP8", "fp8", rows, columns)
    if rows != 1:
        raise weights.wrong("strategy", "group or channel, for 4-bit weights")
    return Scheme("compressed-tensors W4A16", "packed_symmetric" if symmetric else "packed", rows, columns)


def _modelopt(settings: Config) -> Scheme:
    match _word(settings, "quant_algo"):
        case "nvfp4" | "w4a16_nvfp4":
            return _nvfp4(settings)
        case "fp8":
            return Scheme("FP8", "fp8", rows=None)
    raise settings.wrong("quant_algo", "one of ModelOpt's that is read: NVFP4, W4A16_NVFP4 or FP8")


def _nvfp4(settings: Config) -> Scheme:
    if settings.get("group_size", MODELOPT_NVFP4.columns) != MODELOPT_NVFP4.columns:
        raise settings.wrong("group_size", f"{MODELOPT_NVFP4.columns} for NVFP4")
    return MODELOPT_NVFP4


_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _strategy(weights: Config) -> tuple[int | None, int | None]:
    match _word(weights, "strategy"):
        case "tensor":
            return None, None
        case "channel":
            return 1, None
        case "group":
            return 1, _group(weights, "group_size")
        case "block":
            return _block(weights, "block_structure")
    raise weights.wrong("strategy", "tensor, channel, group or block")


def _four_bits(settings: Config, method: str, key: str) -> None:
    if (bits := settings.integer(key, 4)) != 4:
        raise _refusal(settings, f"{bits}-bit {method} (only 4-bit is read)")
    if (word := _word(settings, "pack_dtype", "int32")) != "int32":
        raise _refusal(settings, f"{method} packed into {word} (only int32 is read)")


def _one_plain_scheme(settings: Config) -> None:
    """Of AWQ and GPTQ. A rule in `dynamic` leaves modules out if it begins with "-:", and otherwise changes them."""
    if settings.get("rotation") or settings.get("adapter"):
        raise _refusal(settings, "a rotation or an adapter")
    rules = settings.section("dynamic").values if settings.get("dynamic") else {}
    if any(changes and not rule.startswith("-:") for rule, changes in rules.items()):
        raise _refusal(settings, "layers in several formats (dynamic)")


def _group(settings: Config, key: str) -> int | None:
    size = settings.integer(key, 128, minimum=-1)
    if size == 0:
        raise _refusal(settings, "group size 0")
    return None if size == -1 else size


def _block(settings: Config, key: str) -> tuple[int, int]:
    size = settings.get(key)
    if not isinstance(size, list) or len(size) != 2 or any(not _is_side(side) for side in size):
        raise settings.wrong(key, "two whole numbers, such as [128, 128]")
    return size[0], size[1]


def _is_side(side: object) -> bool:
    return type(side) is int and 1 <= side <= MOST_INTEGER


def _word(settings: Config, key: str, default: str | None = None) -> str | None:
    value: Any = settings.get(key, default)
    if value is not None and not (isinstance(value, str) and len(value) <= 100 and value.isprintable()):
        raise settings.wrong(key, "a string of one word")
    return value and value.lower()


def _names(settings: Config, key: str) -> list[str]:
    names = settings.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.wrong(key, "a list of module names")
    return names


def _refusal(settings: Config, variant: str) -> ModelError:
    return ModelError(
        f"{settings.source}: checkpoints with {variant} are not supported; "
        "load the BF16 or FP16 release, with --weights fp8 or int4 to quantise it"
    )
