"""A model's own multi-token prediction (MTP) layer, read as its drafter."""

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.config import Config
from ..model.drafter import mtp_spec
from ..model.quant_config import read_scheme
from ..model.spec import ModelSpec
from .base import Weights
from .drafter import DrafterWeights
from .hub import Source
from .quantised_checkpoint import open_tensors
from .safetensors_io import FLOATS, list_tensors

MTP = "the model's MTP layer"  # As a drafter's name.
_LAST_TOKENS = 1024  # The head keeps the first ids, which BPE gives to common tokens, and these, for the special ones.


def has_mtp(source: Source, target: ModelSpec) -> bool:
    """A checkpoint may have been saved without its family's."""
    own = target.names.mtp
    return bool(own and mtp_spec(target) and f"{own.fc}.weight" in list_tensors(source))


def read_mtp(source: Source, target: Weights) -> DrafterWeights:
    """Of a model that `has_mtp`."""
    names, spec, tensors = target.spec.names, mtp_spec(target.spec), list_tensors(source)
    own = names.mtp
    assert own
    assert spec
    host, dtype = torch.device("cpu"), torch.float16 if target.spec.dtype == "float16" else torch.bfloat16

    def take(module: str, *shape: int) -> Tensor:
        stored = tensors.pop(f"{module}.weight", None)
        if not stored or stored.shape != shape or stored.dtype not in FLOATS:
            raise ModelError(f"{source.folder}: the weights lack {module}.weight, unquantised, of shape {list(shape)}")
        return stored.read().to(dtype, copy=True)

    fc = take(own.fc, *spec.matrices()["fc"])
    norms = (own.embedding_norm, own.state_norm, own.final_norm)
    embedding_norm, state_norm, final_norm = (
        take(each, spec.hidden).float() + names.zero_centred_norms for each in norms
    )

    # The rest is an ordinary layer, so it is read as a model of one. Its copies of the embedding and head are not.
    prefix, copies = f"{own.layer}.", ("embed_tokens.", "shared_head.")
    inner = {name.removeprefix(prefix): stored for name, stored in tensors.items() if name.startswith(prefix)}
    renamed = {names.in_layer(0, name): stored for name, stored in inner.items() if not name.startswith(copies)}
    alone, scheme = replace(target.spec, layers=(spec.layer,), layer_format=None), None
    if any(stored.dtype not in FLOATS for stored in renamed.values()):
        scheme = read_scheme(Config.read(source.folder / "config.json"))
    ends = {name: tensors[name] for name in (f"{names.embedding}.weight", f"{names.final_norm}.weight")}
    body = open_tensors(source, replace(alone, tied=True), scheme, renamed | ends)

    ids = torch.arange(target.spec.vocab)
    ids = ids if spec.vocab == len(ids) else torch.cat([ids[: spec.vocab - _LAST_TOKENS], ids[-_LAST_TOKENS:]])
    return DrafterWeights(
        spec=spec,
        name=MTP,
        fc=fc,
        embedding_norm=embedding_norm,
        layer=body.layer(0, host, dtype),
        final_norm=final_norm,
        head=target.head(host, dtype)[ids],
        target_ids=ids,
        tap_norm=target.final_norm(host, torch.float32),
        state_norm=state_norm,
        experts=body if spec.layer.experts else None,
    )
