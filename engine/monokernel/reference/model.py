"""The forward pass. It rounds where the kernel does: products take 16-bit inputs, and the residual stays FP32."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.lanes import Lanes
from ..model.mixers import DeltaNet, LatentAttention
from ..model.spec import LayerSpec, ModelSpec
from ..options import Progress
from ..weights.base import Layer, Weights
from .activation import activate
from .attention import attend as attend
from .attention import gate_heads, split_heads
from .cache import LayerCache, State, layer_caches
from .cache import cache_shape as cache_shape
from .delta_net import delta_net
from .experts import mix_experts
from .lanes import Crossing, head_inputs, join_projections, lane_layers
from .latent import latent_heads, latent_values
from .norm import norm_if_any
from .norm import rms_norm as rms_norm
from .rope import RopeTables
from .rope import rope_table as rope_table

Taps = dict[int, Tensor | None]  # Residuals [token, hidden], by the layer that they come out of.


def embed(spec: ModelSpec, embedding: Tensor, tokens: Tensor) -> Tensor:
    rows = embedding[tokens].float()
    return rows if spec.embedding_scale == 1 else rows * rounded(spec.embedding_scale, embedding.dtype)


@cache
def rounded(value: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(value, dtype=dtype))


def project(spec: LayerSpec, layer: Layer, residual: Tensor) -> Tensor:
    """The rows that "qkv" makes."""
    x = rms_norm(residual, layer.attention_norm, spec.rms_eps)
    return F.linear(x.to(layer.qkv.dtype), layer.qkv, layer.qkv_bias)


def before_attention(spec: LayerSpec, layer: Layer, residual: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [head, token, channel], and keys and values [2, head, token, channel], for these rows of `rope`."""
    return split_heads(spec, layer, project(spec, layer, residual), rope)


def mix_positions(
    spec: LayerSpec, layer: Layer, projected: Tensor, rope: Tensor | None, cache: LayerCache, start: int
) -> Tensor:
    """What "out" reads, from the rows that "qkv" made for positions from `start`. They join `cache`."""
    mixer = spec.mixer
    if isinstance(mixer, DeltaNet):
        assert isinstance(cache, State)
        return delta_net(mixer, layer, spec.rms_eps, projected, cache)
    assert isinstance(cache, Tensor)
    assert rope is not None
    return attend_heads(spec, layer, projected, *make_heads(spec, layer, projected, rope), cache, start)


def make_heads(spec: LayerSpec, layer: Layer, projected: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """For either kind of attention, the queries and what the tokens add to the cache."""
    if isinstance(spec.mixer, LatentAttention):
        return latent_heads(spec.mixer, layer, projected, rope)
    return split_heads(spec, layer, projected, rope)


def attend_heads(
    spec: LayerSpec, layer: Layer, projected: Tensor, queries: Tensor, new: Tensor, cache: Tensor, start: int
) -> Tensor:
    """The rest of `mix_positions`."""
    if isinstance(spec.mixer, LatentAttention):
        return latent_values(spec.mixer, layer, attend(queries, new, cache, start, 0, scale=spec.mixer.score_scale))
    mixer = spec.attention
    return gate_heads(mixer, projected, attend(queries, new, cache, start, mixer.window, layer.sinks, mixer.scale))


def add_attention(spec: LayerSpec, layer: Layer, residual: Tensor, mixed: Tensor) -> Tensor:
    return join_attention(spec, layer, residual, attention_output(layer, mixed))


def attention_output(layer: Layer, mixed: Tensor) -> Tensor:
    """Before any norm, so the ranks' add up to the whole layer's."""
    return F.linear(mixed.flatten(1), layer.out, layer.out_bias)


def join_attention(spec: LayerSpec, layer: Layer, residual: Tensor, output: Tensor) -> Tensor:
    return residual + norm_if_any(output, layer.attention_out_norm, spec.rms_eps)


def add_mlp(
    spec: LayerSpec,
    layer: Layer,
    residual: Tensor,
    mix: Callable[..., Tensor] | None = None,
    inputs: dict[str, Tensor] | None = None,
) -> Tensor:
    """A routed layer needs `mix`, which is `mix_experts` for the normalised rows.

    `inputs` gains what "gate_up", "down" and the "experts" read.
    """
    return join_mlp(spec, layer, residual, mlp_outputs(spec, layer, residual, mix, inputs))


def mlp_outputs(
    spec: LayerSpec,
    layer: Layer,
    residual: Tensor,
    mix: Callable[..., Tensor] | None = None,
    inputs: dict[str, Tensor] | None = None,
) -> list[Tensor]:
    """As `attention_output`. There is one, but experts that are `apart` come after the shared expert's."""
    eps, experts, inputs = spec.rms_eps, spec.experts, {} if inputs is None else inputs
    x = inputs["gate_up"] = rms_norm(residual, layer.mlp_norm, eps).to(layer.out.dtype)
    outputs = []
    if dense := spec.dense:
        inputs["down"] = activate(dense, F.linear(x, layer.gate_up, layer.gate_up_bias))
        outputs.append(F.linear(inputs["down"], layer.down, layer.down_bias))
    if experts:
        assert mix is not None
        assert layer.router is not None
        if experts.shared_gate:
            outputs[0] = outputs[0] * F.linear(x.float(), layer.router[experts.count :].float()).sigmoid()
        if experts.apart:
            own = inputs["experts"] = rms_norm(residual, layer.experts_norm, eps).to(x.dtype)
            scored = rms_norm(residual, layer.router_norm, eps).to(x.dtype)
            return [*outputs, mix(own, scored=scored)]
        outputs.append(mix(x))
    return [sum(outputs[1:], outputs[0])]


def join_mlp(spec: LayerSpec, layer: Layer, residual: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    eps = spec.rms_eps
    if spec.experts and spec.experts.apart:
        *shared, routed = outputs
        outputs = [rms_norm(each, layer.shared_out_norm, eps) for each in shared]
        outputs.append(rms_norm(routed, layer.experts_out_norm, eps))
    residual = residual + norm_if_any(sum(outputs[1:], outputs[0]), layer.mlp_out_norm, eps)
    return residual if layer.residual_scale is None else residual * layer.residual_scale


def soft_cap(spec: ModelSpec, logits: Tensor) -> Tensor:
    return logits if spec.softcap is None else (logits / spec.softcap).tanh() * spec.softcap


class Model:
    def __init__(
        self, weights: Weights, device: torch.device, dtype: torch.dtype, context: int, progress: Progress | None = None
    ) -> None:
        self.spec = spec = weights.spec
        self.embedding = weights.embedding(device, dtype)
        self.head = self.embedding if spec.tied else weights.head(device, dtype)
        self.final_norm = weights.final_norm(device, dtype)
        self.ropes = RopeTables(spec, context, device)
        self.layers: list[Layer] = []  # With lanes, each layer's in turn.
        self.experts: list[list[dict[str, Tensor]]] = []
        for index, layer in enumerate(spec.layers):
            whole = weights.layer(index, device, dtype)
            self.layers += lane_layers(layer.attention, whole, spec.lanes.count) if spec.lanes else [whole]
            count = layer.experts.count if layer.experts else 0
            self.experts.append([weights.expert(index, each, device, dtype) for each in range(count)])
            if progress:
                progress("Loading weights", index + 1, len(spec.layers))

    @property
    def rope(self) -> Tensor:
        """The table, in a model that has only one."""
        (table,) = self.ropes.tables
        return table

    def forward(
        self,
        tokens: Tensor,
        cache: Tensor,
        start: int,
        routed: Tensor | None = None,
        taps: Taps | None = None,
        length: int = 0,
    ) -> Tensor:
        """The last layer's residual for tokens at positions from `start`, which join `cache`. Each lane has its own.

        A recurrent state must be at `start`. `routed` [layer, expert] gains the routers' choices, and `taps` the
        outputs of the layers that it names. `length` is the whole text's, if more of it is to come.
        """
        end, caches = start + len(tokens), layer_caches(self.spec, cache)
        ropes = self.ropes.rows(slice(start, end), max(end, length))

        def mix(index: int, layer: Layer, projected: Tensor) -> Tensor:
            return mix_positions(self.spec.layers[index], layer, projected, ropes[index], caches[index], start)

        return self.run_layers(tokens, mix, routed, taps)

    def run_layers(
        self, tokens: Tensor, mix: Callable[[int, Layer, Tensor], Tensor], routed: Tensor | None, taps: Taps | None
    ) -> Tensor:
        """`mix` stands for `mix_positions` in the layer of that index."""
        residual = embed(self.spec, self.embedding, tokens)
        if self.spec.lanes:
            return self._run_lanes(self.spec.lanes, residual, mix)
        for index, spec in enumerate(self.spec.layers):
            layer = self.layer(index)
            residual = add_attention(spec, layer, residual, mix(index, layer, project(spec, layer, residual)))
            tally, fetch = None if routed is None else routed[index], partial(self.fetch, index)
            experts = partial(mix_experts, spec.experts, layer, fetch=fetch, tally=tally) if spec.experts else None
            residual = add_mlp(spec, layer, residual, experts)
            if taps is not None and index in taps:
                taps[index] = residual
        return residual

    def _run_lanes(self, lanes: Lanes, embedded: Tensor, mix: Callable[[int, Layer, Tensor], Tensor]) -> Tensor:
        """[token, lane, hidden]. All lanes' heads attend at once, and share one cache."""
        residuals, attention, mlp = embedded[:, None].repeat(1, lanes.count, 1), Crossing(lanes), Crossing(lanes)
        for index, spec in enumerate(self.spec.layers):
            own = [self.layer(index * lanes.count + lane) for lane in range(lanes.count)]
            projected = torch.stack(list(map(partial(project, spec), own, residuals.unbind(1))), 1)
            mixed = mix(index, own[0], join_projections(spec.attention, projected)).flatten(1).chunk(lanes.count, 1)
            residuals = residuals + attention.updates(torch.stack(list(map(attention_output, own, mixed)), 1))
            outputs = [mlp_outputs(spec, layer, x)[0] for layer, x in zip(own, residuals.unbind(1), strict=True)]
            residuals = residuals + mlp.updates(torch.stack(outputs, 1))
        return residuals

    def layer(self, index: int) -> Layer:
        return self.layers[index]

    def fetch(self, layer: int, ids: list[int]) -> tuple[Tensor, Tensor]:
        """A layer's `Fetch`, for one expert at a time."""
        (index,) = ids
        expert = self.experts[layer][index]
        return expert["gate_up"][None], expert["down"][None]

    def logits(self, residual: Tensor) -> Tensor:
        if self.spec.lanes:
            inputs = head_inputs(self.spec, self.final_norm, residual).to(self.head.dtype).unbind(1)
            return torch.cat(list(map(F.linear, inputs, self.head.chunk(len(inputs)))), 1).float()
        x = rms_norm(residual, self.final_norm, self.spec.rms_eps).to(self.head.dtype)
        return soft_cap(self.spec, F.linear(x, self.head).float())
