"""Holds a learned drafter in the kernel's layout, and fills its KV cache for a prompt."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...reference.drafter import Drafter, cache_shape
from ...reference.model import rope_table
from ...weights.drafter import DrafterWeights
from ...weights.formats import fp8, int4
from ..ngram.proposer import MAX_STEP_TOKENS
from .arguments import TAP_POSITIONS, Repack
from .packing import PackedModel, fill, padded, plain_codes, plain_values, vector_views
from .plan import Plan
from .runtime import Runtime
from .shapes import halves_of
from .source import repack_program


class PackedDrafter:
    def __init__(self, weights: DrafterWeights, model: PackedModel, plan: Plan, context: int, runtime: Runtime) -> None:
        spec, device = weights.spec, runtime.device
        weights, positions = weights.to(device, model.dtype), context + MAX_STEP_TOKENS  # A chain may pass the end.
        self.name, self.taps, self.cache_shape = weights.name, spec.taps, cache_shape(spec, positions)
        self.taps_shape = (TAP_POSITIONS, len(spec.taps), plan.hidden)

        # Each block offers the best of its rows, so the likeliest tokens must not lie together.
        order = torch.randperm(spec.vocab, generator=torch.Generator().manual_seed(0)).to(device)
        # Hidden states have a few huge channels. Their scale goes to the inputs, which leaves even columns to quantise.
        scales = weights.fc.float().square().mean(0).sqrt().clamp(min=1e-4 * float(weights.fc.abs().max()) + 1e-30)
        scales = (scales / scales.max()).to(model.dtype)
        fusion = (weights.fc / scales).chunk(len(spec.taps), 1)
        matrices = {f"fc{tap}": part for tap, part in enumerate(fusion)}
        matrices |= dict(zip(("qkv_embedding", "qkv"), weights.layer.qkv.chunk(2, 1), strict=True))
        matrices |= {name: getattr(weights.layer, name) for name in ("out", "gate_up", "down")}
        streams = _pack(matrices | {"head": weights.head[order]}, plan, runtime)

        kind, tap_weights = plan.draft_kind, scales if weights.tap_norm is None else scales * weights.tap_norm
        head_weights = weights.final_norm if spec.head_norm else torch.ones_like(weights.final_norm)
        own = torch.stack(
            [*tap_weights.chunk(len(spec.taps)), weights.embedding_norm, weights.final_norm, head_weights]
        )
        ffn_at = halves_of(kind.mixer.vectors)
        layer = own.new_zeros(ffn_at + halves_of(kind.ffn.vectors))
        fill(vector_views(layer, kind, ffn_at), weights.layer.vectors())
        embedding = model.embedding if weights.embedding is None else padded(weights.embedding, plan.hidden)
        self.tensors = {
            "draft_streams": streams,
            "draft_vectors": torch.cat([padded(own, plan.hidden).flatten(), layer]),  # DraftVectors, then the layer's.
            "draft_embedding": embedding,
            "draft_rope": rope_table(spec.layer.attention.rope, positions, device),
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


def _pack(matrices: dict[str, Tensor], plan: Plan, runtime: Runtime) -> Tensor:
    shapes, format = {name: matrix.shape for name, matrix in plan.draft_matrices.items()}, plan.draft_kind.grid.format
    if format == "int4":
        even = {name: matrix.new_ones(matrix.shape[1], dtype=torch.float32) for name, matrix in matrices.items()}
        plain = plain_codes({name: int4.quantise(matrix, even[name]) for name, matrix in matrices.items()}, shapes)
    elif format:
        plain = plain_codes({name: fp8.quantise(matrix) for name, matrix in matrices.items()}, shapes)
    else:
        plain = plain_values(matrices, shapes)
    streams = torch.empty(plan.draft_stream_bytes, dtype=torch.uint8, device=runtime.device)
    runtime.compile(repack_program(plan))(Repack(*(tensor.data_ptr() for tensor in (streams, *plain)), pack=True))
    return streams
