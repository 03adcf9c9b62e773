"""Writes a checkpoint as a GGUF file."""

import json
import re

import numpy as np
import pytest

from tests.weights.gguf_conversion import ARCHITECTURES, convert_settings, convert_tensors

gguf = pytest.importorskip("gguf")
TokenType = gguf.TokenType


def write_gguf(folder, path, kind="BF16", *, pre="gpt-2", metadata=None, edit=None, split=0):
    """`kind` is the matrices' ggml type, or a function of their name. `split` is the most tensors in a file.

    `metadata` overrides keys, and None removes one. `edit` changes the dict of FP32 arrays before they are quantised.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    values = {f"{architecture}.{key}": value for key, value in convert_settings(config).items()}
    values |= vocabulary(folder, config["vocab_size"]) | {"tokenizer.ggml.pre": pre} | (metadata or {})
    for key, value in values.items():
        if value is not None:
            unsigned = type(value) is int and value >= 0 and not key.endswith("top_k")
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    tensors = convert_tensors(folder, config)
    if edit:
        edit(tensors)
    for name, array in tensors.items():
        matrix = array.ndim > 1 and name.endswith("weight") and not re.search("gate_inp|conv1d", name)
        chosen = gguf.GGMLQuantizationType[(kind(name) if callable(kind) else kind) if matrix else "F32"]
        writer.add_tensor(name, quantise(array, chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantise(array, kind):
    """Only llama.cpp makes K types and the like, so these get random blocks whose values are small."""
    try:
        return gguf.quantize(array, kind)
    except NotImplementedError:
        columns, size = gguf.GGML_QUANT_SIZES[kind]
    drawn = np.random.default_rng(array.size).integers(256, size=(2000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        small = drawn[np.abs(gguf.dequantize(drawn, kind)).max(1) < 0.5]
    picks = np.random.default_rng(int(np.abs(array).sum() * 1000)).integers(len(small), size=array.size // columns)
    return small[picks].reshape(*array.shape[:-1], -1)


def vocabulary(folder, size):
    described, own = (json.loads((folder / f"tokenizer{name}.json").read_text()) for name in ("", "_config"))
    added = {token["id"]: token for token in described["added_tokens"]}
    spellings = {index: token for token, index in described["model"]["vocab"].items()}
    spellings |= {index: token["content"] for index, token in added.items()}
    tokens = [spellings.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = [TokenType.NORMAL if index in spellings else TokenType.UNUSED for index in range(len(tokens))]
    for index, token in added.items():
        kinds[index] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.bos_token_id": tokens.index(own["bos_token"]),
        "tokenizer.ggml.eos_token_id": tokens.index(own["eos_token"]),
        "tokenizer.chat_template": own["chat_template"],
    }
