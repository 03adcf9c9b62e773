"""A few tokens through the kernel and through PyTorch, at every load: most cards have never run our tests."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import BackendError
from ...reference.lanes import head_inputs
from ...reference.model import rms_norm, soft_cap
from ...request import Sampling
from ..base import Job
from .decoder import Decoder
from .packing import PackedModel
from .prefill import Prefill
from .ranks import Ranks
from .sequence import Sequence

_TOKENS = 7
# Rounding gives a few hundredths, or more where it swaps two experts. Logits that have nothing in common give 1.4.
BOUND = 0.3


@dataclass(frozen=True)
class SelfCheck:
    error: float  # Of the kernel's logits, relative to their spread, at the median token.
    bound: float
    seconds: float


def check_against_pytorch(ranks: Ranks, decoder: Decoder, prefill: Prefill) -> SelfCheck:
    """Raises BackendError on a mismatch. Weights that give PyTorch NaN too are left for a request to report."""
    start, model, tokens = time.perf_counter(), ranks.first.model, _tokens(ranks)
    expected = _sampled_logits(model, prefill.outputs(tokens, ranks.empty_caches(len(tokens))))
    error = median_error(forced_logits(ranks, decoder, tokens)[:, model.sampled_ids], expected)
    if error > BOUND:
        raise BackendError(
            f"the kernel failed its self-check on {model.plan.gpu.name}: its logits differ from PyTorch's by "
            f"{error:.2g} of their spread, and {BOUND} is allowed; please send us `monokernel doctor --report`"
        )
    return SelfCheck(error, BOUND, time.perf_counter() - start)


def check_equal_bits(ranks: Ranks, single: Decoder, multi: Decoder) -> None:
    if not torch.equal(*(forced_logits(ranks, decoder, _tokens(ranks)).nan_to_num() for decoder in (single, multi))):
        raise BackendError(f"the multi-token kernel's logits are not the single-token one's on {ranks.plan.gpu.name}")


def median_error(found: Tensor, expected: Tensor) -> float:
    """Of rows of logits, relative to their spread. Rows that should not be finite don't count."""
    errors = (found - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-30)
    errors = errors.nan_to_num(torch.inf)[expected.isfinite().all(1)]
    return float(errors.median()) if len(errors) else 0.0


def forced_logits(
    ranks: Ranks, decoder: Decoder, tokens: list[int], prefill: Prefill | None = None, prefilled: int = 0
) -> Tensor:
    """The kernel's, after each token that is not `prefilled`. They are NaN from the first position that has any."""
    vocab, caches = decoder.plan.spec.vocab, ranks.empty_caches(len(tokens))
    job = Job(tokens, 1, Sampling(), vocab)
    if prefill:
        prefill.run(tokens[:prefilled], caches, 0, job.cancelled)
    logits = torch.full((len(tokens) - prefilled, vocab), torch.nan, device=caches[0].device)
    decoder.run([sequence := Sequence(job, caches, prefilled, vocab, logits)], strict=False)
    logits[sequence.held - prefilled :] = torch.nan
    return logits


def _tokens(ranks: Ranks) -> list[int]:
    """Ids from the first few thousand, which every tokenizer uses."""
    return [(1000 + 379 * index) % ranks.plan.spec.vocab for index in range(min(_TOKENS, ranks.context))]


def _sampled_logits(model: PackedModel, residuals: Tensor) -> Tensor:
    """From each rank's last residual, [token, rank, hidden]."""
    spec = model.plan.spec
    norm = model.final_norm[: spec.hidden]
    inputs = head_inputs(spec, norm, residuals) if spec.lanes else rms_norm(residuals[:, :1], norm, spec.rms_eps)
    runs = torch.arange(spec.vocab, device=inputs.device)[model.sampled_ids] * inputs.shape[1] // spec.vocab
    # A matrix product here would leave cuBLAS holding a workspace for one more stream.
    return soft_cap(spec, torch.stack([(model.sampled_head * own[runs]).sum(1) for own in inputs.float()]))
