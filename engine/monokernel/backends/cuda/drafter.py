"""Holds a learned drafter in the kernel's layout, and fills its KV cache for a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...model.spec import NEVER_QUANTISED, Format, Shapes
from ...reference.drafter import Drafter
from ...reference.model import rope_table
from ...weights.base import Weights
from ...weights.drafter import DrafterWeights
from ...weights.formats import fp8, int4
from ..ngram.proposer import MAX_STEP_TOKENS
from .arguments import TAP_POSITIONS, Repack
from .packing import PackedModel, fill, padded, plain_codes, plain_values, vector_views
from .plan import Plan
from .runtime import Runtime
from .shapes import Matrix, halves_of
from .source import repack_program


class PackedDrafter:
    def __init__(self, weights: DrafterWeights, model: PackedModel, plan: Plan, context: int, runtime: Runtime) -> None:
        spec, device = weights.spec, runtime.device
        weights, positions = weights.to(device, model.dtype), context + MAX_STEP_TOKENS  # A chain may pass the end.
        self.name, self.taps = weights.name, spec.taps
        self.taps_shape = (TAP_POSITIONS, len(spec.taps), plan.hidden)

        # Each block offers the best of its rows, so the likeliest tokens must not lie together.
        order = torch.randperm(spec.vocab, generator=torch.Generator().manual_seed(0)).to(device)
        matrices, tap_weights = _first_matrices(weights)
        kind, later = plan.draft_kind, list(plan.draft_kind.stream)[0 if spec.mtp else 1 :]
        matrices |= {name: getattr(weights.layer, name) for name in later}
        streams = _pack(matrices | {"head": weights.head[order]}, weights.experts, plan, runtime)

        head_weights = weights.final_norm if spec.head_norm else torch.ones_like(weights.final_norm)
        own = torch.stack([*tap_weights, weights.embedding_norm, weights.final_norm, head_weights])
        ffn_at = halves_of(kind.mixer.vectors)
        layer = own.new_zeros(ffn_at + halves_of(kind.ffn.vectors))
        vectors = {name: part for name, part in weights.layer.vectors().items() if name not in NEVER_QUANTISED}
        fill(vector_views(layer, kind, ffn_at), vectors)
        embedding = model.embedding if weights.embedding is None else padded(weights.embedding, plan.hidden)
        assert spec.layer.rope
        self.tensors = {
            "draft_streams": streams,
            "draft_vectors": torch.cat([padded(own, plan.hidden).flatten(), layer]),  # DraftVectors, then the layer's.
            "draft_embedding": embedding,
            "draft_rope": rope_table(spec.layer.rope, positions, device),
            "draft_ids": weights.target_ids[order].int(),
        }

        none = own.new_empty(0, 0)  # A prompt needs keys and values alone.
        needed = replace(
            weights, head=none, embedding=None, layer=replace(weights.layer, out=none, gate_up=none, down=none)
        )
        self._reference = Drafter(needed, embedding[:, : spec.hidden], context)

    def prefill(self, prompt: Sequence[int], cache: Tensor, start: int, taps: Tensor) -> None:
        """For positions from `start`, each of which also takes the prompt's next token."""
        end = start + len(taps)
        tokens = torch.tensor(prompt[start + 1 : end + 1], device=cache.device)
        cache[:, :, start:end] = self._reference.before_attention(self._reference.fuse(taps), tokens, start)[2]


def _first_matrices(weights: DrafterWeights) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Those that read the taps, the state or the embedding, in parts; and DraftVectors::tap_weights."""
    if weights.spec.mtp:
        assert weights.tap_norm is not None
        assert weights.state_norm is not None
        halves = zip(("fc_embedding", "fc"), weights.fc.chunk(2, 1), strict=True)
        return dict(halves), [weights.tap_norm, weights.state_norm]
    # Hidden states have a few huge channels. Their scale goes to the inputs, which leaves even columns to quantise.
    scales = weights.fc.float().square().mean(0).sqrt().clamp(min=1e-4 * float(weights.fc.abs().max()) + 1e-30)
    scales, taps = (scales / scales.max()).to(weights.fc.dtype), len(weights.spec.taps)
    matrices = {f"fc{tap}": part for tap, part in enumerate((weights.fc / scales).chunk(taps, 1))}
    matrices |= dict(zip(("qkv_embedding", "qkv"), weights.layer.qkv.chunk(2, 1), strict=True))
    return matrices, list((scales if weights.tap_norm is None else scales * weights.tap_norm).chunk(taps))


def _pack(matrices: dict[str, Tensor], experts: Weights | None, plan: Plan, runtime: Runtime) -> Tensor:
    streams = torch.empty(plan.draft_stream_bytes, dtype=torch.uint8, device=runtime.device)
    kind, repack, like = plan.draft_kind, runtime.compile(repack_program(plan)), matrices["head"]

    def pack(own: dict[str, Tensor], padded: Mapping[str, Matrix], expert: int) -> None:
        kept = {name: own.pop(name) for name in padded if name in NEVER_QUANTISED}
        plain = _plain(own, {name: padded[name].shape for name in padded if name in own}, kind.grid.format)
        others = plain_values(kept, kind.shapes(quantisable=False)) if kept else []
        addresses = [tensor.data_ptr() for tensor in (streams, *plain)]
        repack(Repack(*addresses, unquantised=others[0].data_ptr() if others else None, pack=True, expert=expert))

    pack(matrices, plan.draft_matrices, -1)
    for index in range(kind.ffn.experts if experts else 0):
        assert experts
        pack(experts.expert(0, index, like.device, like.dtype), kind.ffn.mlp, index)
    return streams


def _plain(matrices: dict[str, Tensor], shapes: Shapes, format: Format | None) -> list[Tensor]:
    if format == "int4":
        even = {name: matrix.new_ones(matrix.shape[1], dtype=torch.float32) for name, matrix in matrices.items()}
        return plain_codes({name: int4.quantise(matrix, even[name]) for name, matrix in matrices.items()}, shapes)
    if format:
        return plain_codes({name: fp8.quantise(matrix) for name, matrix in matrices.items()}, shapes)
    return plain_values(matrices, shapes)
