"""Measures how strongly a sample of tokens drives each input of each matrix, and prepares a layer for 4 bits.

A few inputs are far larger than the rest, and they multiply their columns' rounding errors. Enlarging such a column,
and shrinking its input where that is made, leaves the layer's function as it was and makes the error smaller
(activation-aware scaling, as in AWQ).
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .eager.model import attend, before_attention, rms_norm, rope_table
from .spec import ModelSpec
from .weights import Layer, Weights

Power = dict[str, Tensor]  # For each matrix, the mean square of each input, over the mean of them all.

_TOKENS = 1024
_FLOOR = 0.01  # An input that the sample left quiet may speak on other text.
_STRENGTH = 0.2  # A column grows by this power of its input's mean square.


class Calibration:
    """Carries the sample through the layers as they are loaded, so that only one is held at a time."""

    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype) -> None:
        self._weights, self._device, self._dtype = weights, device, dtype
        self._powers: list[Power] = []
        self._rope = rope_table(weights.spec, _TOKENS, device)
        self._residual = weights.embedding(device, dtype)[_sample(weights.spec).to(device)].float()

    def balanced(self, index: int) -> tuple[Layer, Power]:
        """A layer that computes the same as the model's, and the power of its own inputs."""
        self._reach(index)
        return balance(self._weights.spec, self._read(index), self._powers[index])

    def head_power(self) -> Tensor:
        spec = self._weights.spec
        self._reach(spec.layers)
        return _power(rms_norm(self._residual, self._weights.final_norm(self._device, self._dtype), spec.rms_eps))

    def _reach(self, index: int) -> None:
        for skipped in range(len(self._powers), index):
            self._read(skipped)

    def _read(self, index: int) -> Layer:
        layer = self._weights.layer(index, self._device, self._dtype)
        if index == len(self._powers):
            self._powers.append(self._run(layer, self._weights.spec.windows[index]))
        return layer

    def _run(self, layer: Layer, window: int) -> Power:
        spec, residual = self._weights.spec, self._residual
        if self._device.type == "cpu":  # Most CPUs only emulate 16-bit products.
            layer = replace(layer, **{name: part.float() for name, part in vars(layer).items() if part is not None})
        inputs = {"qkv": rms_norm(residual, layer.attention_norm, spec.rms_eps)}
        queries, new = before_attention(spec, layer, residual, self._rope)
        inputs["out"] = attend(queries, new, new.new_empty(new.shape), 0, window).flatten(1)
        residual = residual + F.linear(inputs["out"], layer.out, layer.out_bias)
        inputs["gate_up"] = rms_norm(residual, layer.mlp_norm, spec.rms_eps).to(layer.gate_up.dtype)
        gate, up = F.linear(inputs["gate_up"], layer.gate_up, layer.gate_up_bias).chunk(2, -1)
        inputs["down"] = F.silu(gate) * up
        self._residual = residual + F.linear(inputs["down"], layer.down, layer.down_bias)
        return {name: _power(values) for name, values in inputs.items()}


def balance(spec: ModelSpec, layer: Layer, power: Power) -> tuple[Layer, Power]:
    # Query heads that share a KV head get their values from the same rows, so they share those rows' factors.
    shared = power["out"].view(spec.kv_heads, -1, spec.head_dim).mean(1, keepdim=True)
    grow = {name: _factors(power[name], layer.qkv.dtype) for name in ("qkv", "gate_up", "down")}
    values = _factors(shared, layer.qkv.dtype)
    grow["out"] = values.expand(-1, spec.heads // spec.kv_heads, -1).flatten()

    parts = {name: getattr(layer, name) * factors for name, factors in grow.items()}
    parts["attention_norm"] = layer.attention_norm / grow["qkv"]
    parts["mlp_norm"] = layer.mlp_norm / grow["gate_up"]
    for name, last_rows in (("qkv", values.flatten()), ("gate_up", grow["down"])):
        shrink = F.pad(last_rows, (len(parts[name]) - len(last_rows), 0), value=1.0)
        parts[name] /= shrink[:, None]
        if (bias := getattr(layer, f"{name}_bias")) is not None:
            parts[f"{name}_bias"] = bias / shrink
    return replace(layer, **parts), {name: power[name] / factors.float().square() for name, factors in grow.items()}


def _sample(spec: ModelSpec) -> Tensor:
    """Random ids need no tokenizer and favour no language. BPE numbers common tokens first, so low ids come often."""
    return (
        (spec.vocab ** torch.rand(_TOKENS, generator=torch.Generator().manual_seed(0))).long().clamp(max=spec.vocab - 1)
    )


def _power(inputs: Tensor) -> Tensor:
    """Where the sample overflowed, or left every input at zero, all inputs count the same."""
    power = inputs.float().square().mean(0)
    power = power / power.mean()
    return torch.where(power.isfinite().all(), power + _FLOOR, 1.0)


def _factors(power: Tensor, dtype: torch.dtype) -> Tensor:
    return (power**_STRENGTH).to(dtype)
