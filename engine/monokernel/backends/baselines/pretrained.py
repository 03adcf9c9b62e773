"""A checkpoint in transformers' own class for its family, for the models that we don't implement.

transformers is handed settings and tensors, and never the folder, so it can't run a repository's code.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from ...errors import ModelError
from ...model.config import MOST_INTEGER, Config, read_text
from ...model.families.common import MOST_LAYERS
from ..base import ForeignSpec
from ..failures import explain

# These can name code to fetch, as can the private keys that mirror them.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "transformers_weights")
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len")
_ACTIVE_KEYS = ("num_experts_per_tok", "moe_topk", "top_k_experts")
_CLASSES: Any = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)


class Pretrained:
    """Making one checks all that needs no weights. A ModelError says why transformers can't run the model."""

    def __init__(self, config: Config) -> None:
        family = config.get("model_type")
        if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
            own = ", and a repository's own code is never run" if config.get("auto_map") else ""
            raise ModelError(f"transformers {transformers.__version__} does not know it either{own}")
        for part in (config, config.section("text_config")):
            if part.get("quantization_config"):
                raise ModelError("transformers would run only its BF16 or FP16 release, and this one is quantised")
            if type(layers := part.get("num_hidden_layers")) is int and layers > MOST_LAYERS:
                raise part.wrong("num_hidden_layers", f"at most {MOST_LAYERS:,}")
        try:
            # Read again, since transformers tells 2.0 from 2.
            values = json.loads(read_text(Path(config.source)), object_hook=_settings)
            with _quiet(), torch.device("meta"):
                whole = transformers.CONFIG_MAPPING[family].from_dict(values)
                self._kind, self._config = _decoder(whole)
                self.spec = _spec(self._kind(self._config), whole)
        except ModelError:
            raise
        except Exception as error:  # Each family raises what it likes.
            raise ModelError(f"transformers can't build it ({_brief(error)})") from error

    def load(self, files: Iterable[Path], device: torch.device, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """The model, and the names of the stored tensors that it has no use for."""
        tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
        try:
            with _quiet():
                model, report = self._kind.from_pretrained(
                    None,
                    config=self._config,
                    state_dict=tensors,
                    dtype=dtype,
                    ignore_mismatched_sizes=True,  # So that the report names them.
                    output_loading_info=True,
                )
            # transformers fills such tensors with random numbers.
            if wrong := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
                raise ModelError(
                    f"The weights lack {min(wrong)} in the shape that config.json implies; download them again, and "
                    "use the config that came with them"
                )
            model.generation_config = type(model.generation_config)()  # The engine samples, and ends the answer.
            return model.to(device).eval(), sorted(report["unexpected_keys"])
        except Exception as error:
            raise explain(error)  # noqa: B904 - explain() sets the cause


def _settings(values: dict[str, Any]) -> Any:
    if "__float__" in values:  # How transformers saves infinity.
        return float(values["__float__"])
    return {key: each for key, each in values.items() if key not in _CODE_KEYS and key[:1] != "_"}


def _decoder(config: Any) -> tuple[Any, Any]:
    """The class that writes text for this config, and the part of the config that it takes."""
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    encodes = getattr(config, "is_encoder_decoder", False) or (masked and not getattr(config, "is_decoder", False))
    for classes in () if encodes else _CLASSES:
        if type(config) in classes:
            kind, text = classes[type(config)], config.get_text_config()
            return kind, text if kind.config_class is type(text) else config
    raise ModelError("it is not a causal language model")


def _spec(model: Any, whole: Any) -> ForeignSpec:
    model.tie_weights()
    text, decoder = whole.get_text_config(), model.get_decoder()
    head = model.get_output_embeddings().weight
    read, apart = head.numel(), {head, model.get_input_embeddings().weight}
    active = next(filter(None, (getattr(text, key, None) for key in _ACTIVE_KEYS)), None)
    for name, each in decoder.named_parameters():
        if each not in apart:
            routed = isinstance(active, int) and each.ndim == 3 and "expert" in name
            read += each[0].numel() * active if routed else each.numel()
    positions = next((found for key in _POSITION_KEYS if (found := getattr(text, key, None) or 0) > 0), MOST_INTEGER)
    stored = str(whole.dtype or text.dtype).removeprefix("torch.")
    return ForeignSpec(
        vocab=len(head),
        max_positions=positions,
        dtype="bfloat16" if stored == "bfloat16" else "float16" if stored == "float16" else "float32",
        parameters=sum(each.numel() for each in model.parameters()),
        parameters_per_token=read,
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """What matters in transformers' reports becomes an error or a note."""
    settings: Any = transformers.logging
    level, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity(logging.CRITICAL)
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(level)
        if bars:
            settings.enable_progress_bar()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
