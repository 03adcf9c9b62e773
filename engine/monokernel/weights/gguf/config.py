"""A GGUF file's metadata, as the config.json that its model would have."""

from collections import Counter

from gguf import LlamaFileType

from ...errors import ModelError
from ...model.quant_config import GGUF_TYPE
from ..safetensors_io import FLOATS
from .architectures import ARCHITECTURES, Settings, Values
from .header import Header

_DTYPES = {"F16": "float16", "F32": "float32"}
_FILE_TYPES = {int(each): each.name.removeprefix("MOSTLY_") for each in LlamaFileType if "MOSTLY_" in each.name}


def as_config(header: Header) -> Values:
    metadata = header.metadata
    if metadata.get("general.type", "model") != "model" or header.architecture == "clip":
        raise ModelError(f"{header.file} is an adapter, a projector or the like; give the file of the model itself")
    if header.architecture not in ARCHITECTURES:
        wanted = f"one that is read from GGUF: {', '.join(ARCHITECTURES)}. For others, use the safetensors release"
        raise metadata.wrong("general.architecture", wanted)
    if not isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        raise metadata.wrong("tokenizer.ggml.tokens", "the vocabulary")
    values = ARCHITECTURES[header.architecture](Settings(header))
    return values | {"vocab_size": len(tokens)} | _storage(header)


def _storage(header: Header) -> Values:
    """A file does not say what its weights were before they were quantised. BF16 has the range for any model."""
    held: Counter[str] = Counter()
    for stored in header.tensors.values():
        held[stored.dtype] += stored.size
    kinds = [kind for kind, _ in held.most_common()]
    if not (quantised := [kind for kind in kinds if kind not in FLOATS]):
        return {"dtype": _DTYPES.get(next(iter(kinds), ""), "bfloat16")}
    code = header.metadata.get("general.file_type")
    name = _FILE_TYPES.get(code) if type(code) is int else None
    return {"dtype": "bfloat16", GGUF_TYPE: name if name and name not in FLOATS else quantised[0]}
