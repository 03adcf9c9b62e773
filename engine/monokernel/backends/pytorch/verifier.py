"""One job's steps on a packed model. Each runs a tree of drafts at once, and then answers from it while it can."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...reference.model import Taps
from ..ngram.proposer import Node
from .drafting import Chains, TreeProposer
from .packed import PackedModel


@dataclass
class _Row:
    token: int
    position: int
    children: dict[int, int] = field(default_factory=dict)  # Their rows, by token.


class Verifier:
    def __init__(
        self, model: PackedModel, cache: Tensor, done: int, proposer: TreeProposer | None, chains: Chains | None
    ) -> None:
        """`cache` holds the positions before `done`."""
        self._model, self._cache, self._done, self._proposer, self._chains = model, cache, done, proposer, chains
        self._rows: list[_Row] = []
        self._row = 0  # That of the last token taken.

    def move(self, cache: Tensor) -> None:
        """Goes on in a cache that holds the same positions. What is left of the last step's tree is run again."""
        self._cache, self._rows = cache, []

    @torch.inference_mode()
    def prefill(self, tokens: Sequence[int], end: int) -> Tensor:
        """The residuals of the prompt's next tokens, up to `end`."""
        taps = self._empty_taps()
        residual = self._model.forward(torch.tensor(tokens[self._done : end]), self._cache, self._done, taps=taps)
        self._done = end
        if self._chains:
            self._chains.see(_stacked(taps))
            self._chains.catch_up(tokens, keep=1)
        return residual

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int]) -> Tensor:
        """One row, for what follows `tokens`."""
        while self._done < len(tokens):
            row = self._rows[self._row].children.get(tokens[self._done]) if self._rows else None
            if row is None:
                self._step(tokens)
            self._row = row or 0
            self._made.keep(self._row, self._done)
            self._done += 1
            if self._chains:
                self._chains.see(self._taps[self._row, None])
        return self._logits[self._row, None]

    @torch.inference_mode()
    def finish(self, tokens: Sequence[int]) -> None:
        """Leaves the drafter's cache as complete as the target's, for a prompt that goes on from here."""
        if self._chains:
            self._chains.catch_up(tokens)

    def _step(self, tokens: Sequence[int]) -> None:
        """Tokens that a grammar forced go first, as a chain; the drafts follow the last token alone."""
        node = root = Node()
        for token in tokens[self._done + 1 : -1][: self._model.step_tokens - 1]:
            node = node.children.setdefault(token, Node())
        if self._proposer and self._done == len(tokens) - 1:
            root = self._proposer.tree(tokens)
        self._rows = []
        self._add(tokens[self._done], self._done, root)
        fed, taps = torch.tensor([row.token for row in self._rows]), self._empty_taps()
        residual, self._made = self._model.step(fed, [row.position for row in self._rows], self._cache, taps)
        self._logits = self._model.logits(residual)
        if self._chains:
            self._taps = _stacked(taps)

    def _add(self, token: int, position: int, node: Node) -> int:
        index = len(self._rows)
        self._rows.append(row := _Row(token, position))
        row.children = {child: self._add(child, position + 1, below) for child, below in node.children.items()}
        return index

    def _empty_taps(self) -> Taps:
        return dict.fromkeys(self._chains.taps if self._chains else ())


def _stacked(taps: Taps) -> Tensor:
    return torch.stack([tap for tap in taps.values() if tap is not None], 1)
