"""Latent attention, on either side of the attention itself, which has one KV head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.mixers import LatentAttention
from ..weights.base import Layer
from .norm import rms_norm
from .rope import rotate


def latent_heads(mixer: LatentAttention, layer: Layer, projected: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [head, token, channel] and the tokens' rows of the cache [1, 1, token, channel], from "qkv"'s rows."""
    assert layer.k_up is not None
    dtype, eps = projected.dtype, mixer.latent_eps
    queries, latent, shared = torch.split(projected, [mixer.q_rank or mixer.q_dim, mixer.kv_rank, mixer.rope_dim], 1)
    if layer.q_up is not None:
        queries = F.linear(rms_norm(queries, layer.q_norm, eps).to(dtype), layer.q_up)
    queries = torch.unflatten(queries, 1, (mixer.heads, -1)).transpose(0, 1)
    plain, turned = torch.split(queries, [mixer.plain_dim, mixer.rope_dim], -1)
    absorbed = plain @ torch.unflatten(layer.k_up, 0, (mixer.heads, -1)).mT
    new = torch.cat([rms_norm(latent, layer.k_norm, eps), rotate(shared, rope)], 1).to(dtype)
    return torch.cat([absorbed, rotate(turned, rope).to(dtype)], -1), new[None, None]


def latent_values(mixer: LatentAttention, layer: Layer, attended: Tensor) -> Tensor:
    """What "out" reads, from each head's mixture of cached rows [token, head, channel]."""
    assert layer.v_up is not None
    latents = attended[..., : mixer.kv_rank].transpose(0, 1)
    return (latents @ torch.unflatten(layer.v_up, 0, (mixer.heads, -1)).mT).transpose(0, 1).flatten(1)
