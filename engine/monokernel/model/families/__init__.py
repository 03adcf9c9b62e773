"""config.json -> ModelSpec. A family is a function here, and a row of FAMILIES."""

from collections.abc import Callable

from ..config import Config
from ..quant_config import as_stored, read_scheme
from ..spec import ModelSpec
from .deepseek import deepseek_v3, glm4_moe_lite
from .gemma import gemma3, gemma4
from .gpt_oss import gpt_oss
from .laneformer import laneformer
from .llama import llama, ministral3, mistral, phi3, smollm3
from .qwen import qwen2, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen3_next
from .wrappers import WRAPPERS, text_config

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "deepseek_v3": deepseek_v3,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "glm4_moe_lite": glm4_moe_lite,
    "gpt_oss": gpt_oss,
    "laneformer": laneformer,
    "llama": llama,
    "ministral": mistral,
    "ministral3": ministral3,
    "mistral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "smollm3": smollm3,
}


def read_spec(config: Config) -> ModelSpec:
    """Raises UnsupportedError for a family or a setting that we don't implement."""
    config = text_config(config)
    if not isinstance(family := config.get("model_type"), str):
        raise config.wrong("model_type", "the name of a family, such as llama")
    if family not in FAMILIES:
        named = sorted({*FAMILIES, *WRAPPERS} - {f"{wrapper}_text" for wrapper in WRAPPERS})
        raise config.unsupported("model_type", f"a supported family: {', '.join(named)}")
    scheme = read_scheme(config)
    config.only("rope_interleaved", False)
    config.only("is_causal", True)
    spec = FAMILIES[family](config)
    if spec.layers[0].ffn.activation == "silu":
        config.only("hidden_act", "silu", "swish")
    if family != "gemma4_text":
        config.only("per_layer_config", {})
    return as_stored(spec, config, scheme)
