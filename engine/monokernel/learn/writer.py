"""Has the model follow scripts in many slots at once. Each starts its next by itself, without the host."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference.model import soft_cap
from ..text.tokenizer import Tokenizer
from .graph import Graphed
from .mixers import empty_slots
from .scripts import ANSWER, ASK, ASK_SENTENCE, Script
from .target import BatchedModel

# A record has these columns for each slot. Its token is the one that follows the position whose taps come with it.
TOKEN, ROLE, CONVERSATION, TOPIC = range(4)
PROMPT, SAMPLED, GREEDY = range(3)  # The roles of a token.

_SAMPLED_SHARE, _ANSWER_TEMPERATURE = 0.35, 0.7
_LOG_MIN_P = -5.0
_WHOLE_SHARE = 0.15  # Of conversations, those that repeat the shared opening, so that the drafter sees it too.


class Writer:
    def __init__(
        self,
        model: BatchedModel,
        tokenizer: Tokenizer,
        eos: frozenset[int],
        first: Sequence[Script],
        later: Sequence[Script],
        taps: Sequence[int],
        *,
        length: int,
        shared: int,
    ) -> None:
        """There is a slot for each of `first`, which runs once; then it draws from `later`.

        Each slot holds `length` positions, of which the first `shared` are the same in every script.
        """
        scripts, slots = [*later, *first], len(first)
        self._later = len(later)
        self._model, self._taps, self._length, self._shared = model, taps, length, shared
        self._vocab, device = min(model.spec.vocab, tokenizer.size), model.device
        self._cache = empty_slots(model.spec, slots, length, device, model.dtype)
        self._whole_share = 1.0 if model.spec.state_values else _WHOLE_SHARE  # A recurrent state can't be cut back.

        texts = [tokenizer.token_bytes(token) for token in range(self._vocab)]
        marks = eos | set(tokenizer.special.values())
        self._ends_answer = torch.tensor([token in eos for token in range(self._vocab)], device=device)
        self._ends_question = torch.tensor([token in marks for token in range(self._vocab)], device=device)
        self._ends_sentence = torch.tensor([text.endswith((b".", b"?")) for text in texts], device=device)
        self._breaks_line = torch.tensor([b"\n" in text for text in texts], device=device)

        self._steps = torch.tensor([step for script in scripts for step in script.steps] + [ANSWER], device=device)
        self._starts = torch.tensor([0, *accumulate(len(script.steps) for script in scripts[:-1])], device=device)
        self._script_topics = torch.tensor([script.topic for script in scripts], device=device)
        self._graph = Graphed(self._step) if device.type == "cuda" and model.spec.experts is None else None

        pick = torch.arange(len(later), len(scripts), device=device)
        self._positions = torch.zeros(slots, dtype=torch.long, device=device)
        self._tokens, self._cursors = self._steps[self._starts[pick]], self._starts[pick] + 1
        self._topics, self._conversations = self._script_topics[pick], torch.zeros_like(pick)
        self._sampled = torch.rand(slots, device=device) < _SAMPLED_SHARE

    def step(self) -> tuple[Tensor, Tensor]:
        """Taps [slot, tap, hidden] and records [slot, column], valid until the next step."""
        return (self._graph or self._step)()

    @torch.no_grad()
    def _step(self) -> tuple[Tensor, Tensor]:
        model, positions = self._model, self._positions
        taps = model.forward(self._tokens, self._cache, positions, self._shared, self._taps)
        command = self._steps[self._cursors]
        answering, brief = command == ANSWER, command == ASK_SENTENCE
        asking = brief | (command == ASK)
        chosen = self._choose(taps[:, -1], torch.where(answering, self._sampled * _ANSWER_TEMPERATURE, 1.0))

        # A question that is cut drops the chosen token for the script's next. One that ends a sentence keeps it.
        too_long = positions >= self._shared + (self._length - self._shared) // 3
        cut = asking & (self._ends_question[chosen] | (brief & self._breaks_line[chosen]) | too_long)
        moves = torch.where(cut, 2, ((command >= 0) | (brief & self._ends_sentence[chosen])).long())
        tokens = torch.where(cut, self._steps[self._cursors + 1], torch.where(command >= 0, command, chosen))
        roles = torch.where(answering, GREEDY - self._sampled.long(), PROMPT)
        records = torch.stack([tokens, roles, self._conversations, self._topics], 1)

        done = (answering & self._ends_answer[chosen]) | (positions + 1 == self._length)
        draws = torch.rand(3, len(done), device=done.device)
        pick = (draws[0] * self._later).long().clamp_max(self._later - 1)
        first = (
            draws[1] >= self._whole_share
        ) * self._shared  # A slot still holds the opening from its last conversation.
        cursors = self._starts[pick] + first
        for state, fresh, running in (
            (self._tokens, self._steps[cursors], tokens),
            (self._cursors, cursors + 1, self._cursors + moves),
            (self._positions, first, positions + 1),
            (self._topics, self._script_topics[pick], self._topics),
            (self._conversations, self._conversations + 1, self._conversations),
            (self._sampled, draws[2] < _SAMPLED_SHARE, self._sampled),
        ):
            state.copy_(torch.where(done, fresh, running))
        return taps, records

    def _choose(self, residual: Tensor, temperatures: Tensor) -> Tensor:
        """Gumbel sampling, among tokens that are not far behind the best."""
        model = self._model
        logits = soft_cap(model.spec, F.linear(model.normed(residual).to(model.dtype), model.head)[:, : self._vocab])
        unlikely = logits < logits.amax(1, keepdim=True) + _LOG_MIN_P
        noise = torch.empty(logits.shape, device=logits.device).exponential_().clamp_min_(1e-20).log_()
        return noise.mul_(-temperatures[:, None]).add_(logits).masked_fill_(unlikely, -torch.inf).argmax(1)
