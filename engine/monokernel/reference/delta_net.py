"""A gated delta net, between its two matrices. All of it is FP32."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.mixers import DeltaNet
from ..weights.base import Layer
from .cache import State
from .norm import rms_norm

_CHUNK = 64  # Tokens whose writes are solved for together.


class _Heads(NamedTuple):
    """[..., token, value head, channel]. The last two have one channel."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    strengths: Tensor
    log_decays: Tensor


def delta_net(net: DeltaNet, layer: Layer, eps: float, projected: Tensor, state: State) -> Tensor:
    """What "out" reads, for the rows [token, channel] that "qkv" made. `state` moves past them.

    With one token each, several conversations may go at once, along a first axis of `projected` and of `state`.
    """
    assert layer.decay_rate is not None
    assert layer.step_bias is not None
    inputs, _, strengths, steps = torch.split(projected, [net.conv_dim, net.out_dim, *[net.value_heads] * 2], -1)
    turned, values = torch.tensor_split(_convolve(layer, inputs, state.history), [net.conv_dim - net.out_dim], -1)
    turned = torch.unflatten(turned, -1, (-1, net.key_dim))
    turned = turned * (turned.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = turned.repeat_interleave(net.value_heads // net.key_heads, -2).chunk(2, -2)
    heads = _Heads(
        queries * net.key_dim**-0.5,
        keys,
        torch.unflatten(values, -1, (-1, net.value_dim)),
        strengths.float().sigmoid()[..., None],
        (-layer.decay_rate * F.softplus(steps.float() + layer.step_bias))[..., None],
    )
    read = (_one_token if projected.shape[-2] == 1 else _in_chunks)(heads, state.matrices)
    return gate_reads(net, layer, eps, projected, read.flatten(-2))


def gate_reads(net: DeltaNet, layer: Layer, eps: float, projected: Tensor, read: Tensor) -> Tensor:
    """What "out" reads, from what the queries found [..., token, channel]."""
    normed = rms_norm(torch.unflatten(read, -1, (-1, net.value_dim)), layer.head_norm, eps).flatten(-2)
    gates = projected[..., net.conv_dim : net.conv_dim + net.out_dim]
    return (normed * F.silu(gates.float())).to(projected.dtype)


def _convolve(layer: Layer, inputs: Tensor, history: Tensor) -> Tensor:
    assert layer.conv is not None
    count, weights, seen = inputs.shape[-2], layer.conv.float(), torch.cat([history, inputs], -2)
    history.copy_(seen[..., count:, :])
    total = seen[..., :count, :] * weights[0]
    for lag in range(1, len(weights)):
        total.addcmul_(seen[..., lag : lag + count, :], weights[lag])
    return F.silu(total)


def _one_token(heads: _Heads, matrices: Tensor) -> Tensor:
    """The delta rule: what the key recalls is moved towards the value."""
    query, key, value, strength, log_decay = (part.transpose(-3, -2) for part in heads)
    matrices.mul_(log_decay.exp())
    matrices.addcmul_(key.mT, strength * (value - key @ matrices))
    return (query @ matrices).transpose(-3, -2)


def _in_chunks(heads: _Heads, matrices: Tensor) -> Tensor:
    """The same for many tokens, in matrix products.

    Within a chunk, each token's write depends linearly on the earlier writes and on the state before the chunk. Solving
    that makes the state after a chunk an affine function of the state before it, and only those are applied in turn.
    """
    count = len(heads.keys)
    size = min(count, _CHUNK)
    # [chunk, head, token, channel]. Padding neither writes nor decays.
    padded = (F.pad(part, (0, 0, 0, 0, 0, -count % size)) if count % size else part for part in heads)
    queries, keys, values, strengths, log_decays = (
        torch.unflatten(part, 0, (-1, size)).transpose(1, 2).contiguous() for part in padded
    )
    faded = log_decays.cumsum(2)
    since_start, between = faded.exp(), (faded - faded.mT).clamp_max_(0).exp_().tril_()
    identity = torch.eye(size, device=keys.device)
    coupling = (keys @ keys.mT).mul_(between).mul_(strengths)  # The solver reads only what is below its diagonal.
    solved = torch.linalg.solve_triangular(coupling, identity, upper=False, unitriangular=True) * strengths.mT
    fresh, recalled = solved @ values, (solved * since_start.mT) @ keys  # The writes are fresh - recalled @ state.

    at_end = (keys * between[:, :, -1, :, None]).mT
    carried = (at_end @ recalled).neg_()
    carried.diagonal(dim1=-2, dim2=-1).add_(since_start[:, :, -1])
    states = torch.cat([matrices[None], at_end @ fresh])
    for chunk, carry in enumerate(carried):
        states[chunk + 1].baddbmm_(carry, states[chunk])
    matrices.copy_(states[-1])

    writes = fresh - recalled @ states[:-1]
    read: Tensor = ((queries @ keys.mT).mul_(between) @ writes).addcmul_(since_start, queries @ states[:-1])
    return read.transpose(1, 2).flatten(0, 1)[:count]
