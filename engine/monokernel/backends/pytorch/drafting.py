"""A learned drafter's chains for one job, merged with the n-gram proposer's guesses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ...reference.drafter import NOISE_SHARE, SHARPNESS, Drafter
from ...weights.drafter import DrafterWeights
from ..base import Job
from ..gumbel import gumbel
from ..ngram.proposer import (
    CERTAIN,
    MISSES_BEFORE_REST,
    NOMINAL_THRESHOLDS,
    REST_STEPS,
    NgramProposer,
    Node,
    Thresholds,
)
from .packed import PackedMatrix, pack_layer

_WORTHWHILE = 0.15  # The chance of acceptance that pays for making a draft and verifying it.
# With AVX2, a seventh row makes FBGEMM go over the weights again.
_MOST_DRAFTS = 7 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 5
_BESIDE_A_DRAFTER = Thresholds(0, CERTAIN * 35 // 100, CERTAIN * 35 // 100)  # Weaker guesses would crowd out its chain.


def packed_drafter(weights: DrafterWeights, embedding: Tensor, context: int) -> Drafter:
    drafter = Drafter(weights, embedding, context)
    fc, head = (cast(Tensor, PackedMatrix(matrix, invariant=False)) for matrix in (weights.fc, weights.head))
    drafter.weights = replace(drafter.weights, fc=fc, head=head, layer=pack_layer(weights.layer, invariant=False))
    return drafter


class Chains:
    def __init__(self, drafter: Drafter, cache: Tensor, job: Job, start: int) -> None:
        """`cache` holds the positions before `start`."""
        self.taps = drafter.spec.taps
        self._drafter, self.cache, self._sampling, self._done = drafter, cache, job.sampling, start
        self._seed = torch.tensor([job.sampling.seed & 0xFFFFFFFF, job.sampling.seed >> 32])
        self._states: list[Tensor] = []  # Of the positions from `_done` that the target has seen.

    def see(self, taps: Tensor) -> None:
        """The target's next positions: [position, tap, hidden]."""
        self._states.append(taps)

    def catch_up(self, tokens: Sequence[int], keep: int = 0) -> None:
        """Caches each position that has been seen, and whose next token is known, but for the last `keep`."""
        if not self._states:
            return
        seen, start = torch.cat(self._states), self._done
        if (count := min(len(seen), len(tokens) - 1 - start) - keep) > 0:
            following = torch.tensor(tokens[start + 1 : start + 1 + count])
            *_, new = self._drafter.before_attention(self._drafter.fuse(seen[:count]), following, start)
            self.cache[:, :, start : start + count] = new
            self._states, self._done = [seen[count:]], start + count

    def draft(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Tokens to follow these, of which the target has seen all but the last, each with its probability."""
        self.catch_up(tokens, keep=1)
        if not sum(map(len, self._states)):  # The whole prompt was cached, and no taps are.
            return
        drafter, temperature, ids = self._drafter, self._sampling.temperature, self._drafter.weights.target_ids
        state, token, at = drafter.fuse(torch.cat(self._states)), tokens[-1], self._done
        while True:
            output = drafter.forward(state, torch.tensor([token]), self.cache, at)
            scores = drafter.logits(output)[0]
            if temperature:  # The target will draw the same noise.
                scores = scores + NOISE_SHARE * temperature * gumbel(self._seed, torch.tensor(at + 2), ids)
            chance, row = (scores * SHARPNESS).softmax(0).max(0)
            state, token, at = drafter.next_states(output), int(ids[row]), at + 1
            yield token, float(chance)


class TreeProposer(NgramProposer):
    """Shows a step's drafts before it judges them, and adds a drafter's chain to them."""

    def __init__(self, job: Job, ngrams: Tensor, step_tokens: int, chains: Chains | None) -> None:
        super().__init__(job, ngrams, _BESIDE_A_DRAFTER if chains else NOMINAL_THRESHOLDS, step_tokens)
        self._chains, self._most = chains, step_tokens - 1
        self._last = len(job.prompt) + job.max_tokens - 1
        self._awaited: tuple[int, int] | None = None  # The place and the token of the last chain's first draft.
        self._missed = 0  # Steps since one of those was right.

    def tree(self, tokens: Sequence[int]) -> Node:
        """Its root stands for the last of `tokens`, which are the prompt and all that has been judged."""
        if self._node is None:
            self._node = self._begin_step()
            if self._chains and self._pays(tokens):
                self._graft(self._node, self._chains.draft(tokens), len(tokens))
        return self._node

    def _pays(self, tokens: Sequence[int]) -> bool:
        """After a run of misses, the drafter gets only an occasional try."""
        hit = self._awaited is not None and tokens[self._awaited[0]] == self._awaited[1]
        self._missed, self._awaited = 0 if hit else self._missed + 1, None
        return self._missed <= MISSES_BEFORE_REST or self._missed % REST_STEPS == 0

    def _graft(self, node: Node, chain: Iterator[tuple[int, float]], place: int) -> None:
        room, reach = min(self._most, _MOST_DRAFTS) - _size(node), 1.0
        for depth in range(min(self._most, self._last - place)):
            if room <= 0 or not (draft := next(chain, None)):
                return
            token, reach = draft[0], reach * draft[1]
            if not depth:
                self._awaited = place, token
            if token not in node.children:
                if not reach >= _WORTHWHILE:
                    return
                node.children[token], room = Node(), room - 1
            node = node.children[token]


def _size(node: Node) -> int:
    return sum(1 + _size(child) for child in node.children.values())
