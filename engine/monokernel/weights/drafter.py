"""A learned drafter's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..model.drafter import DrafterSpec
from ..model.spec import ModelSpec
from .base import Layer, Weights
from .random import RandomWeights


@dataclass(frozen=True, eq=False)
class DrafterWeights:
    """Matrices are [outputs, inputs], in the shapes of `spec.matrices()`. As loaded, they are on the CPU."""

    spec: DrafterSpec
    name: str  # Where it came from, for the user: a folder, or a Hugging Face name.
    fc: Tensor  # Its columns take the taps in the order of `spec.taps`.
    embedding_norm: Tensor
    layer: Layer  # In EAGLE-3, `attention_norm` is the state's, and `qkv` takes the normed embedding, then that.
    final_norm: Tensor
    head: Tensor
    target_ids: Tensor  # int64: the target's token for each row of the head.
    tap_norm: Tensor | None = None  # A weight for each channel of the taps, where the spec has such a norm.
    embedding: Tensor | None = None  # Indexed by the target's tokens. None means the target's own.
    state_norm: Tensor | None = None  # Only of an MTP layer, as is the next.
    experts: Weights | None = None  # They are those of its layer 0, and are read only when asked for.

    def to(self, device: torch.device, dtype: torch.dtype) -> "DrafterWeights":
        return self.map(lambda part: part.to(device, dtype if part.is_floating_point() else part.dtype))

    def map(self, change: Callable[[Tensor], Tensor]) -> "DrafterWeights":
        layer = Layer(**{name: change(part) for name, part in vars(self.layer).items() if part is not None})
        own = {name: change(part) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, layer=layer, **own)  # type: ignore[arg-type]


def random_drafter(spec: DrafterSpec, target_vocab: int, seed: int = 0) -> DrafterWeights:
    """Seeded noise in FP32. It times like a real drafter, but its drafts are right only by chance."""
    generator = torch.Generator().manual_seed(seed)
    shapes = spec.matrices()

    def matrix(rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns).normal_(0, columns**-0.5, generator=generator)

    def norm(size: int) -> Tensor:
        return torch.empty(size).normal_(1, 0.1, generator=generator)

    alone = ModelSpec(spec.hidden, (spec.layer,), spec.vocab, 1, spec.layer.rms_eps)
    body = RandomWeights(alone, seed + 1)
    layer = body.layer(0, torch.device("cpu"), torch.float32)
    return DrafterWeights(
        spec=spec,
        name="random weights",
        fc=matrix(*shapes["fc"]),
        embedding_norm=norm(spec.hidden),
        layer=replace(layer, qkv=matrix(*shapes["qkv"])),
        final_norm=norm(spec.hidden),
        head=matrix(*shapes["head"]),
        target_ids=torch.randperm(target_vocab, generator=generator)[: spec.vocab].sort().values,
        tap_norm=norm(len(spec.taps) * spec.target_hidden) if spec.tap_norm else None,
        embedding=None if spec.hidden == spec.target_hidden else matrix(target_vocab, spec.hidden),
        state_norm=norm(spec.hidden) if spec.mtp else None,
        experts=body if spec.layer.experts else None,
    )
