"""Measures how strongly a sample of tokens drives each input of each matrix, and prepares a layer for 4 bits.

A few inputs are far larger than the rest, and they multiply their columns' rounding errors. Enlarging such a column,
and shrinking its input where that is made, leaves the layer's function as it was and makes the error smaller
(activation-aware scaling, as in AWQ).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.mixers import LatentAttention
from ..model.spec import Attention, LayerSpec, Mlp, ModelSpec
from ..reference.activation import activate
from ..reference.cache import State, cache_shape, layer_caches
from ..reference.experts import mix_experts
from ..reference.model import add_attention, add_mlp, embed, mix_positions, project, rms_norm
from ..reference.rope import RopeTables
from ..weights.base import Layer, Weights

Power = dict[str, Tensor]  # For each matrix, the mean square of each input, over the mean of them all.

_TOKENS = 1024
_EXPERT_TOKENS = 256  # Of those, each expert is judged on this many, whichever experts they chose: some get none.
_TOGETHER = 8  # Experts held at once.
_FLOOR = 0.01  # An input that the sample left quiet may speak on other text.
_STRENGTH = 0.2  # A column grows by this power of its input's mean square.
_NORMS = {"qkv": "attention_norm", "q_up": "q_norm", "gate_up": "mlp_norm", "experts": "experts_norm"}  # Of inputs.


class Calibration:
    """Carries the sample through the layers as they are loaded, so that only one is held at a time."""

    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype) -> None:
        self._weights, self._device, self._dtype = weights, device, dtype
        self._powers: list[Power] = []
        self._expert_inputs: dict[int, tuple[Tensor, Tensor | None]] = {}  # With the layer's gate_up_bias.
        self._ropes = RopeTables(weights.spec, _TOKENS, device).rows(slice(None), _TOKENS)
        self._residual = embed(weights.spec, weights.embedding(device, dtype), _sample(weights.spec).to(device))
        torch.cuda.empty_cache()  # Or cuBLAS's lasting workspace would land in the embedding's block, and hold it.

    def balanced(self, index: int) -> tuple[Layer, Power]:
        """A layer that computes the same as the model's, and the power of its own inputs."""
        self._reach(index)
        return balance(self._weights.spec.layers[index], self._read(index), self._powers[index])

    def balanced_expert(self, layer: int, index: int) -> tuple[dict[str, Tensor], Power]:
        """As `balanced`, for an expert of the layer that that returns."""
        self._reach(layer + 1)
        ffn, expert = (
            self._weights.spec.layers[layer].ffn,
            self._weights.expert(layer, index, self._device, self._dtype),
        )
        (x, biases), powers = self._expert_inputs[layer], self._powers[layer]
        inner = activate(ffn, F.linear(x, expert["gate_up"].to(x.dtype), None if biases is None else biases[index]))
        return balance_expert(ffn, expert, {"gate_up": powers.get("experts", powers["gate_up"]), "down": _power(inner)})

    def head_power(self) -> Tensor:
        spec = self._weights.spec
        self._reach(len(spec.layers))
        return _power(rms_norm(self._residual, self._weights.final_norm(self._device, self._dtype), spec.rms_eps))

    def _reach(self, index: int) -> None:
        for skipped in range(len(self._powers), index):
            self._read(skipped)

    def _read(self, index: int) -> Layer:
        layer = self._weights.layer(index, self._device, self._dtype)
        if index == len(self._powers):
            self._powers.append(self._run(index, layer))
        return layer

    def _run(self, index: int, layer: Layer) -> Power:
        spec, layer = self._weights.spec.layers[index], widened_on_cpu(layer)
        fetch = partial(self._fetch, index, layer.out.dtype)
        mix = partial(mix_experts, spec.experts, layer, fetch=fetch, together=_TOGETHER) if spec.experts else None
        self._residual, inputs = run_layer(self._weights.spec, index, layer, self._residual, self._ropes[index], mix)
        if spec.experts:
            x = inputs.get("experts", inputs["gate_up"])
            self._expert_inputs[index] = x[-_EXPERT_TOKENS:].clone(), layer.gate_up_bias
        return {name: _power(values) for name, values in inputs.items()}

    def _fetch(self, layer: int, dtype: torch.dtype, ids: list[int]) -> tuple[Tensor, Tensor]:
        experts = [self._weights.expert(layer, index, self._device, self._dtype) for index in ids]
        gate_up, down = (torch.stack([expert[name] for expert in experts]).to(dtype) for name in ("gate_up", "down"))
        return gate_up, down


def widened_on_cpu(layer: Layer) -> Layer:
    """Most CPUs only emulate 16-bit products."""
    return layer.widened() if layer.attention_norm.device.type == "cpu" else layer


def run_layer(
    model: ModelSpec,
    index: int,
    layer: Layer,
    residual: Tensor,
    rope: Tensor | None,
    mix: Callable[..., Tensor] | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """For one whole text, the residual after a layer, and what each of its matrices read."""
    residual, inputs = run_mixer(model, index, layer, residual, rope)
    return add_mlp(model.layers[index], layer, residual, mix, inputs), inputs


def run_mixer(
    model: ModelSpec, index: int, layer: Layer, residual: Tensor, rope: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """The part of `run_layer` before the MLP."""
    spec = model.layers[index]
    alone = model.with_layers([spec])
    (cache,) = layer_caches(alone, layer.out.new_zeros(cache_shape(alone, len(residual))))
    # Autograd can't follow a write to one of several views.
    cache = cache.detach() if isinstance(cache, Tensor) else State(*(part.detach() for part in cache))
    inputs = {"qkv": rms_norm(residual, layer.attention_norm, spec.rms_eps)}
    projected = project(spec, layer, residual)
    if isinstance(spec.mixer, LatentAttention) and spec.mixer.q_rank:
        inputs["q_up"] = rms_norm(projected[:, : spec.mixer.q_rank], layer.q_norm, spec.mixer.latent_eps)
    inputs["out"] = mix_positions(spec, layer, projected, rope, cache, 0)
    return add_attention(spec, layer, residual, inputs["out"]), inputs


def balance(spec: LayerSpec, layer: Layer, power: Power, strength: float = _STRENGTH) -> tuple[Layer, Power]:
    mixer, experts, dtype = spec.mixer, spec.experts, layer.qkv.dtype
    grow = {name: _factors(power[name], dtype, strength) for name in power if name != "out"}
    if experts and experts.format:  # Quantised experts stay as they are.
        grow.get("experts", grow["gate_up"]).fill_(1)
    if "down" in grow and spec.ffn.gate_limit:  # The clamp does not let up's rows shrink.
        grow["down"].fill_(1)
    shrink = {"gate_up": _last(grow["down"], len(layer.gate_up))} if "down" in grow else {}
    if isinstance(mixer, Attention) and not mixer.v_norm:  # Elsewhere no rows of "qkv" scale the inputs of "out".
        # Query heads that share a KV head get their values from the same rows, so they share those rows' factors.
        values = _factors(power["out"].view(mixer.kv_heads, -1, mixer.head_dim).mean(1, keepdim=True), dtype, strength)
        grow["out"] = values.expand(-1, mixer.heads // mixer.kv_heads, -1).flatten()
        shrink["qkv"] = F.pad(values.flatten(), (mixer.q_dim + mixer.kv_dim, mixer.gated * mixer.q_dim), value=1.0)

    # `balance_expert` follows suit for the experts.
    own = spec.matrices(layer.qkv.shape[1])
    parts = {name: getattr(layer, name) * factors for name, factors in grow.items() if name in own}
    parts |= {norm: getattr(layer, norm) / grow[name] for name, norm in _NORMS.items() if name in grow}
    if layer.router is not None and "experts" not in grow:
        parts["router"] = layer.router * grow["gate_up"]
    for name, factors in shrink.items():
        parts[name] /= factors[:, None]
        if (bias := getattr(layer, f"{name}_bias")) is not None:
            parts[f"{name}_bias"] = bias / factors
    return replace(layer, **parts), power | _weakened(power, grow)


def balance_expert(ffn: Mlp, expert: dict[str, Tensor], power: Power) -> tuple[dict[str, Tensor], Power]:
    grow = {name: _factors(power[name], matrix.dtype) for name, matrix in expert.items()}
    if ffn.gate_limit or ffn.bias:  # Up's rows can't shrink under a clamp, or without their bias.
        grow["down"].fill_(1)
    parts = {name: matrix * grow[name] for name, matrix in expert.items()}
    parts["gate_up"] /= _last(grow["down"], len(parts["gate_up"]))[:, None]
    return parts, _weakened(power, grow)


def _last(factors: Tensor, rows: int) -> Tensor:
    return F.pad(factors, (rows - len(factors), 0), value=1.0)


def _weakened(power: Power, grow: dict[str, Tensor]) -> Power:
    return {name: power[name] / factors.float().square() for name, factors in grow.items()}


def _sample(spec: ModelSpec) -> Tensor:
    """Random ids need no tokenizer and favour no language. BPE numbers common tokens first, so low ids come often."""
    return (
        (spec.vocab ** torch.rand(_TOKENS, generator=torch.Generator().manual_seed(0))).long().clamp(max=spec.vocab - 1)
    )


def _power(inputs: Tensor) -> Tensor:
    return relative_power(inputs.float().square().mean(0))


def relative_power(squares: Tensor) -> Tensor:
    """Where the sample overflowed, or left every input at zero, all inputs count the same."""
    power = squares / squares.mean()
    return torch.where(power.isfinite().all(), power + _FLOOR, 1.0)


def _factors(power: Tensor, dtype: torch.dtype, strength: float = _STRENGTH) -> Tensor:
    return (power**strength).to(dtype)
