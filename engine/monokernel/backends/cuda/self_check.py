"""A few tokens through the kernel and through PyTorch, at every load: most cards have never run our tests."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import BackendError
from ...reference.model import cache_shape, rms_norm, soft_cap
from ...request import Sampling
from ..base import Job
from .decoder import Decoder
from .packing import PackedModel
from .prefill import Prefill
from .sequence import Sequence

_TOKENS = 7
# Rounding gives a few hundredths, or more where it swaps two experts. Logits that have nothing in common give 1.4.
_BOUND = 0.3


@dataclass(frozen=True)
class SelfCheck:
    error: float  # Of the kernel's logits, relative to their spread, at the median token.
    bound: float
    seconds: float


def check_against_pytorch(model: PackedModel, decoder: Decoder, prefill: Prefill, context: int) -> SelfCheck:
    """Raises BackendError on a mismatch. Weights that give PyTorch NaN too are left for a request to report."""
    start, spec = time.perf_counter(), model.plan.spec
    tokens, cache = _sample(model, context)
    outputs = rms_norm(prefill.outputs(tokens, cache), model.final_norm[: spec.hidden], spec.rms_eps)
    # A matrix product here would leave cuBLAS holding a workspace for one more stream.
    expected = soft_cap(spec, torch.stack([(model.sampled_head * output).sum(1) for output in outputs.float()]))
    found = _logits(decoder, tokens, cache.zero_())[:, model.sampled_ids]
    errors = (found - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-30)
    errors = errors.nan_to_num(torch.inf)[expected.isfinite().all(1)]
    error = float(errors.median()) if len(errors) else 0.0
    if error > _BOUND:
        raise BackendError(
            f"the kernel failed its self-check on {model.plan.gpu.name}: its logits differ from PyTorch's by "
            f"{error:.2g} of their spread, and {_BOUND} is allowed; please send us `monokernel doctor --report`"
        )
    return SelfCheck(error, _BOUND, time.perf_counter() - start)


def check_equal_bits(model: PackedModel, single: Decoder, multi: Decoder, context: int) -> None:
    tokens, cache = _sample(model, context)
    if not torch.equal(*(_logits(decoder, tokens, cache.zero_()).nan_to_num() for decoder in (single, multi))):
        raise BackendError(f"the multi-token kernel's logits are not the single-token one's on {model.plan.gpu.name}")


def _sample(model: PackedModel, context: int) -> tuple[list[int], Tensor]:
    """Ids from the first few thousand, which every tokenizer uses, and a cache for them."""
    spec, count = model.plan.spec, min(_TOKENS, context)
    return [(1000 + 379 * index) % spec.vocab for index in range(count)], model.embedding.new_zeros(
        cache_shape(spec, count)
    )


def _logits(decoder: Decoder, tokens: list[int], cache: Tensor) -> Tensor:
    """NaN from the first position that has any."""
    vocab = decoder.plan.spec.vocab
    logits = torch.full((len(tokens), vocab), torch.nan, device=cache.device)
    decoder.run([sequence := Sequence(Job(tokens, 1, Sampling(), vocab), cache, 0, vocab, logits)], strict=False)
    logits[sequence.held :] = torch.nan
    return logits
