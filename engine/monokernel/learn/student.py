"""The drafter while it learns: its parameters, and its chains of drafts from all the positions of many rows at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..model.config import Config
from ..model.drafter import ROPE_THETA, DrafterSpec
from ..model.rope import read_rope
from ..model.spec import Attention, LayerSpec, Mlp, ModelSpec
from ..reference.model import rope_table
from ..weights.base import Layer
from ..weights.drafter import DrafterWeights

DEPTH = 7  # The most drafts in a chain.
_HEAD_DIM = 64
# Not cuDNN's, which takes seconds to plan each shape.
_ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FIRST_GAINS = {"fc": 1.0, "q": 1.2, "k": 1.2, "v": 1.0, "out": 0.5, "gate": 1.0, "up": 1.0, "down": 0.5, "norm": 0.3}


def drafter_shape(target: ModelSpec, window: int) -> DrafterSpec:
    """Every head has values of its own, since only through them does the token reach the residual."""
    hidden, layers = target.hidden, len(target.layers)
    heads = 16 if hidden >= 1536 else 8 if hidden >= 512 else 2
    rope, _ = read_rope(Config({"rope_theta": ROPE_THETA}), _HEAD_DIM, target.max_positions)
    layer = LayerSpec(Attention(heads, heads, _HEAD_DIM, rope, window), Mlp(-(-hidden // 64) * 128), 1e-6)
    vocab = min(16_384 if hidden >= 1024 else 8192, target.vocab // 64 * 64 or target.vocab)
    taps = tuple(sorted({layers * 2 // 5, layers * 3 // 4, layers - 1}))  # The last also gives the labels.
    return DrafterSpec(hidden, hidden, layer, vocab, taps, norm_before_residual=True)


@dataclass(frozen=True)
class Sizes:
    """The usual size of each channel. The parameters act on vectors divided by these, which saving folds in."""

    taps: Tensor  # [tap * hidden]
    embedding: Tensor  # After an RMSNorm without weights.
    output: Tensor  # Of what the target's head reads.


class Drafts(NamedTuple):
    """One depth of the chains that go on."""

    anchors: Tensor  # [row, chain]: the position at which each began.
    outputs: Tensor  # [row, chain, hidden]: what the head reads.
    survival: Tensor  # [row, chain]: the caller adds to this, and the chains with the most go on.


class Student:
    def __init__(self, spec: DrafterSpec, embedding: Tensor, sizes: Sizes, dtype: torch.dtype) -> None:
        """Each matrix is a direction, and the logarithm of a gain for each row."""
        self.spec, self.dtype = spec, dtype
        self._embedding, self._sizes, device = embedding, sizes, embedding.device
        mixer, shapes = spec.layer.attention, spec.matrices()
        head, half = (mixer.q_dim, 2 * spec.hidden), (spec.layer.ffn.intermediate, spec.hidden)
        own = {"q": head, "k": head, "v": head, "gate": half, "up": half}
        own |= {name: shapes[name] for name in ("fc", "out", "down")}
        self.directions = {name: torch.randn(shape, device=device) for name, shape in own.items()}
        # With keys that equal their queries, half of the heads begin by attending to the newest token.
        self.directions["k"][: mixer.q_dim // 2] = self.directions["q"][: mixer.q_dim // 2]
        rows = {name: shape[0] for name, shape in own.items()} | {"norm": spec.hidden}
        self.gains = {name: torch.full((rows[name],), gain, device=device).log() for name, gain in _FIRST_GAINS.items()}
        for parameter in (*self.directions.values(), *self.gains.values()):
            parameter.requires_grad_()
        cos, sin = rope_table(mixer.rope, mixer.window + DEPTH, device).to(dtype).unbind(-1)
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def _matrix(self, *names: str, dtype: torch.dtype) -> Tensor:
        scale = self.directions[names[0]].shape[1] ** -0.5
        return torch.cat([(self.directions[n] * (self.gains[n].exp() * scale)[:, None]).to(dtype) for n in names])

    @torch.no_grad()
    def export(self, name: str, head: Tensor, target_ids: Tensor) -> DrafterWeights:
        fc, qkv, out, gate_up, down = self._matrices(torch.float32)
        ones = torch.ones_like(self._sizes.output)
        layer = Layer(attention_norm=ones, qkv=qkv, out=out, mlp_norm=ones, gate_up=gate_up, down=down)
        final_norm = self.gains["norm"].exp() * self._sizes.output
        fc, embedding_norm = fc / self._sizes.taps, 1 / self._sizes.embedding
        return DrafterWeights(self.spec, name, fc, embedding_norm, layer, final_norm, head, target_ids)

    @torch.no_grad()
    def resume(self, saved: DrafterWeights) -> None:
        """The inverse of `export`, with this run's sizes."""
        saved, sizes = saved.to(self._embedding.device, torch.float32), self._sizes
        columns = torch.cat([saved.embedding_norm * sizes.embedding, saved.layer.attention_norm])
        matrices = {"fc": saved.fc * sizes.taps, "out": saved.layer.out, "down": saved.layer.down}
        matrices |= zip("qkv", (saved.layer.qkv * columns).chunk(3), strict=True)
        matrices |= zip(("gate", "up"), saved.layer.gate_up.chunk(2), strict=True)
        for name, matrix in matrices.items():
            gain = matrix.norm(dim=1).clamp_min(1e-12)
            self.directions[name].copy_(matrix * (matrix.shape[1] ** 0.5 / gain)[:, None])
            self.gains[name].copy_(gain.log())
        self.gains["norm"].copy_((saved.final_norm / sizes.output).log())

    def _matrices(self, dtype: torch.dtype) -> list[Tensor]:
        stacks = (["fc"], ["q", "k", "v"], ["out"], ["gate", "up"], ["down"])
        return [self._matrix(*names, dtype=dtype) for names in stacks]

    def chains(self, features: Tensor, tokens: Tensor, visible: Tensor, counts: Sequence[int]) -> Iterator[Drafts]:
        """A chain from each position, as decoding would draft it if every draft were right.

        `features` is [row, position, tap * hidden], `tokens` follow those positions, and `visible` is the mask
        [row, position, position]. `counts` says how many of a row's chains reach each depth.
        """
        fc, qkv, out, gate_up, down = self._matrices(self.dtype)
        embedding_norm = (1 / self._sizes.embedding).to(self.dtype)
        final_norm = (self.gains["norm"].exp() * self._sizes.output).to(self.dtype)
        (rows, length), heads, device = tokens.shape, self.spec.layer.attention.heads, tokens.device
        states = F.linear(features, fc)
        anchors = torch.arange(length, device=device).expand(rows, -1)
        survival = torch.zeros(rows, length, device=device)
        drafted: list[tuple[Tensor, Tensor]] = []  # Keys and values [row, chain, head, channel], after the first depth.
        for depth, count in enumerate(counts):
            if count < anchors.shape[1]:
                best = survival.topk(count).indices
                states, anchors, survival = (take(part, best) for part in (states, anchors, survival))
                drafted = [(take(keys, best), take(values, best)) for keys, values in drafted]
            positions = anchors + depth
            embedded = self._embedding[tokens.gather(1, positions.clamp_max(length - 1))].to(self.dtype)
            residual = self._norm(states)
            x = F.linear(torch.cat([self._norm(embedded, embedding_norm), residual], -1), qkv)
            turned, values = torch.split(x.view(rows, count, 3 * heads, _HEAD_DIM), [2 * heads, heads], 2)
            cos, sin = self._cos[positions][:, :, None], self._sin[positions][:, :, None]
            queries, keys = torch.addcmul(turned * cos, turned.roll(_HEAD_DIM // 2, -1), sin).chunk(2, 2)
            if depth:
                drafted.append((keys, values))
            else:
                context = keys, values
            # A chain sees the context up to its anchor, and its own drafts.
            own = torch.eye(count, dtype=torch.bool, device=device).expand(rows, -1, -1)
            mask = torch.cat([take(visible, anchors), *[own] * depth], -1)[:, None]
            keys, values = (torch.cat(parts, 1).transpose(1, 2) for parts in zip(context, *drafted, strict=True))
            with sdpa_kernel(_ATTENTIONS):
                mixed = F.scaled_dot_product_attention(queries.contiguous().transpose(1, 2), keys, values, mask)
            residual = residual + F.linear(mixed.transpose(1, 2).flatten(2), out)
            gate, up = F.linear(self._norm(residual), gate_up).chunk(2, -1)
            states = residual + F.linear(F.silu(gate) * up, down)
            yield Drafts(anchors, self._norm(states, final_norm), survival)

    def _norm(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, self.spec.layer.rms_eps)


def take(values: Tensor, places: Tensor) -> Tensor:
    """values[row, places[row, i]]. Unlike indexing, its gradient needs no sort."""
    first = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
    return torch.unflatten(values.flatten(0, 1).index_select(0, (first + places).flatten()), 0, places.shape)
