"""The models that the calculator takes: a shape's name, or a config.json of any family."""

from dataclasses import dataclass, replace

from ..backends.cuda import plan, support
from ..backends.cuda.probe import Gpu
from ..errors import BackendError, ModelError, RequestError
from ..gpus import Card
from ..model.config import Config
from ..model.families import FAMILIES, read_spec
from ..model.families.wrappers import WRAPPERS, text_config, unwrap
from ..model.presets import SHAPES
from ..model.spec import ModelSpec
from .foreign import MOST_LAYERS, read_outline, stored_formats
from .sizes import Outline, as_run, splits_of

_USUAL_LAYERS = "Its sizes are those of a usual decoder with these settings, without any image or audio encoder."
_DENSE_INSTEAD = " Its sparse attention is counted as if it read the whole KV cache."
# The loader refuses some values of these, and none changes a count of parameters or of cached values.
_SIZELESS = (
    *("quantization", "compression_config", "dtype", "torch_dtype", "rope_", "partial_rotary_factor", "hidden_act"),
    *("attn_logit_softcapping", "scoring_func", "topk_", "n_group", "swiglu_", "use_bidirectional_attention"),
)


@dataclass(frozen=True)
class Subject:
    name: str
    model: ModelSpec | Outline
    obstacle: str | None = None  # Why the kernel does not run it.
    assumption: str | None = None

    @property
    def shape(self) -> str | None:
        """The name under which it may have been measured."""
        return next((name for name, spec in SHAPES.items() if spec == self.model and not self.obstacle), None)

    def refusal_on(self, card: Card, weights: str | None, gpus: int = 1, kv: str | None = None) -> str | None:
        """Why the kernel's plan fails for these cards and formats, where it runs the model on others."""
        planned = not self.obstacle and card.kernel != "unsupported" and gpus in splits_of(self.model, weights)
        if isinstance(self.model, ModelSpec) and planned:
            try:
                plan.plan_ranks(as_run(self.model, weights, kv), [Gpu.of(card)] * gpus, None)
            except BackendError as error:
                return str(error)
        return None


def of_spec(name: str, spec: ModelSpec) -> Subject:
    reason = support.obstacle(spec)
    return Subject(name, spec, reason and f"PyTorch would run it, far slower: {reason}.")


def _deepseek_v4(name: str, total: float, active: float, layers: int, experts: int) -> Subject:
    """What a token does not read is the experts that it passes over, and that gives an expert's size."""
    chosen = 6
    expert = (total - active) / (layers * (experts - chosen))
    outline = Outline(
        layers=layers,
        max_positions=1 << 20,
        dense=round(active - layers * chosen * expert),
        routed_layers=layers,
        experts=experts,
        active_experts=chosen,
        expert=expert,
        layer_format="fp8",
        expert_format="mxfp4",
    )
    assumption = (
        f"The model goes by its published size: {active / 1e9:.0f}B of {total / 1e9:,.0f}B parameters active, in "
        f"{layers} layers that take {chosen} of {experts} experts. Its compressed KV cache is not counted, nor the "
        "extra stages of its attention and its residual."
    )
    return Subject(name, outline, "monokernel does not run DeepSeek V4.", assumption)


_DEEPSEEK_V4 = (
    _deepseek_v4("deepseek-v4-flash", 284e9, 13e9, layers=43, experts=256),
    _deepseek_v4("deepseek-v4-pro", 1.6e12, 49e9, layers=61, experts=384),
)
NAMED = {name: of_spec(name, spec) for name, spec in SHAPES.items()} | {each.name: each for each in _DEEPSEEK_V4}


def of_shape(name: str) -> Subject:
    if name not in NAMED:
        raise RequestError(f"There is no shape {name!r}; use one of {', '.join(NAMED)}", "shape")
    return NAMED[name]


def of_config(name: str, config: Config) -> Subject:
    if type(layers := config.get("num_hidden_layers")) is int and layers > MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"at most {MOST_LAYERS}")  # Before a spec takes time for each.
    family = config.get("model_type")
    if not isinstance(family, str):
        raise config.wrong("model_type", "the name of a family, such as llama")
    if family == "deepseek_v4" and (known := _as_deepseek_v4(config)):
        return replace(known, name=name)
    try:
        return of_spec(name, read_spec(config))
    except ModelError as error:
        refusal = error
    ours = family in FAMILIES or family in WRAPPERS
    obstacle = f"The kernel does not run it: {refusal}" if ours else f"The kernel does not run the {family[:80]} family"
    if spec := _nearest_spec(config):
        return Subject(name, spec, f"{obstacle}.")
    try:
        outline = read_outline(config)
    except ModelError as error:
        raise (
            refusal if ours else ModelError(f"{obstacle}, and the calculator can't size this model: {error}")
        ) from None
    return Subject(name, outline, f"{obstacle}.", _USUAL_LAYERS + _DENSE_INSTEAD * bool(config.get("index_topk")))


def _nearest_spec(whole: Config) -> ModelSpec | None:
    """That of the same sizes, for a variant of a family that the loader reads, in a wrapper that it may not know."""
    try:
        if (config := text_config(whole)) is whole and whole.get("text_config"):
            config = unwrap(whole, family="", tied=False)
        kept = {key: value for key, value in config.values.items() if not key.startswith(_SIZELESS)}
        spec = read_spec(Config(kept, config.source))
        layers, experts = stored_formats(config)
    except ModelError:
        return None
    return replace(spec, layer_format=layers).with_experts(format=experts)


def _as_deepseek_v4(config: Config) -> Subject | None:
    sizes = config.get("num_hidden_layers"), config.get("n_routed_experts")
    for known in _DEEPSEEK_V4:
        if isinstance(outline := known.model, Outline) and sizes == (outline.layers, outline.experts):
            layers, experts = stored_formats(config)
            return replace(known, model=replace(outline, layer_format=layers, expert_format=experts))
    return None
