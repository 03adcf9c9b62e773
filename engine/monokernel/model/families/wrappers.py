"""Models that are published with a vision encoder around their decoder. We run the decoder alone."""

from ..config import Config
from .common import with_sizes

# The decoder's family, and whether its head is tied, where the config does not say.
WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}
_OF_THE_WHOLE = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")
# transformers' sizes for the families whose own config.json must give them.
_SIZES = {"llama": (4096, 11_008, 32, 32, 32_000), "mistral": (4096, 14_336, 32, 32, 32_000)}


def text_config(config: Config) -> Config:
    """The decoder's settings, with those that its wrapper decides. Any other config stays as it is."""
    if not isinstance(wrapper := config.get("model_type"), str) or wrapper not in WRAPPERS:
        return config
    if config.get("text_config") is None:
        raise config.wrong("text_config", "an object")
    return unwrap(config, *WRAPPERS[wrapper])


def unwrap(config: Config, family: str, tied: bool) -> Config:
    inner = config.section("text_config")
    if sizes := _SIZES.get(str(inner.get("model_type", family))):
        inner = with_sizes(inner, *sizes)
    outer = {key: config.get(key) for key in _OF_THE_WHOLE if config.get(key) is not None}
    return Config({"model_type": family, "tie_word_embeddings": tied, **inner.values, **outer}, inner.source)
