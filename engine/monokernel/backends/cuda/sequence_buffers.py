"""What one job keeps in device memory, beside its KV cache."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base import Job
from ..ngram.proposer import LONGEST_MATCH, PRIOR_RATES, led
from .arguments import IN_PROMPT, AcceptanceStats


@cache
def _prior_stats(rates: tuple[int, ...]) -> bytes:
    """Filling a struct's array from Python would delay every first token."""
    return bytes(AcceptanceStats(0, 0, 0, 0, (-1,) * 3, (-1,) * 8, rates))


class SequenceBuffers:
    def __init__(self, job: Job, vocab: int, device: torch.device) -> None:
        """`vocab` counts the padding rows too."""
        self._job, self._vocab, self._device = job, vocab, device
        self._seen, self._bias = self._count(()), self._spread_bias()
        self._mask: Tensor | None = None

        stats = AcceptanceStats.from_buffer_copy(_prior_stats(PRIOR_RATES))
        stats.proposed_at, stats.shift = len(job.prompt), -len(job.prompt)
        parts: list[Any] = [led(job.prompt), led(job.prediction, job.prompt), np.frombuffer(bytes(stats), np.int32)]
        sizes = [len(parts[0]) + job.max_tokens, len(parts[1]), len(parts[2])]
        starts = [0, *accumulate((size + 3) // 4 * 4 for size in sizes)]  # A scan reads four words at a time.
        words = np.zeros(starts[-1], np.int32)
        for start, part in zip(starts, parts, strict=False):
            words[start : start + len(part)] = part
        self._words = torch.from_numpy(words).to(device)
        self._text, self._prediction, self._stats = (self._words.data_ptr() + 4 * start for start in starts[:3])

    def addresses(self) -> dict[str, Any]:
        """By the fields of `arguments.Sequence`."""
        return {
            "text": self._text + 4 * LONGEST_MATCH,
            "prediction": self._prediction + 4 * LONGEST_MATCH,
            "stats": self._stats if self._job.speculate else None,
            "seen": address(self._seen),
            "bias": address(self._bias),
            "mask": address(self._mask),
        }

    def rewrite(self, answer: Sequence[int]) -> None:
        """Puts the answer in place of whatever the kernel made."""
        start = LONGEST_MATCH + len(self._job.prompt)
        self._words[start : start + len(answer)] = torch.tensor(answer, dtype=torch.int32)
        self._seen = self._count(answer)

    def set_mask(self, mask: NDArray[np.uint32] | None) -> None:
        self._mask = None if mask is None else torch.tensor(mask.view(np.int32), device=self._device)

    def _count(self, answer: Sequence[int]) -> Tensor | None:
        sampling = self._job.sampling
        if (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (1, 0, 0):
            return None
        seen = np.bincount(np.array(answer, np.int64), minlength=self._vocab).astype(np.int32)
        seen[np.array(self._job.prompt)] |= IN_PROMPT
        return torch.from_numpy(seen).to(self._device)

    def _spread_bias(self) -> Tensor | None:
        if not (biases := self._job.logit_bias):
            return None
        bias = np.zeros(self._vocab, np.float32)
        bias[list(biases)] = list(biases.values())
        return torch.from_numpy(bias).to(self._device)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
