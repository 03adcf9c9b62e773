"""One job on the device: how far it has come over any number of launches."""

import time

import torch
from torch import Tensor

from ...errors import BackendError, MonokernelError
from ...request import Logprobs
from ..arena import Extent
from ..base import Job, Tokens, Verdict
from ..constraint import Constraint
from ..ngram.proposer import MAX_STEP_TOKENS
from ..sampling import logprobs
from . import arguments
from .records import Clock, Record
from .sequence_buffers import SequenceBuffers, address

MAX_POSITIONS = 4096
_SPECULATING_POSITIONS = 1024  # The cost of a draft grows with the position, and each launch has one threshold.
_LOGPROB_POSITIONS = 32  # Log-probabilities come from logits that a short launch leaves behind.
_REWINDABLE_POSITIONS = 32  # Of a launch that may have to be taken back, and its tokens fed again.
_LEAST_TEMPERATURE, _LEAST_PENALTY = 1e-15, 1e-15  # Their quotients must stay finite in FP32.


class Sequence:
    def __init__(
        self, job: Job, caches: Extent | list[Tensor], held: int, vocab: int, logits: Tensor | None = None
    ) -> None:
        """`vocab` counts the padding rows too. `logits` is to get a row for each position from `held`.

        An extent may be moved between launches. Bare tensors, one for each rank, must have space for the whole job.
        """
        self.job, self.tokens = job, list(job.prompt)
        self.extent = Extent(caches, len(job.prompt) + job.max_tokens) if isinstance(caches, list) else caches
        device = self.cache.device
        self.held = self.cached = held  # This many of the tokens are in the cache.
        self.error: MonokernelError | None = None
        self.strayed = False  # The launch has gone past a token that the grammar refused, so the rest of it is void.
        self.taps: Tensor | None = None  # Where a learned drafter serves this job.
        self.served_at = time.perf_counter()  # When its reader last got tokens.
        self.rewind = MAX_POSITIONS  # The most positions that its cache can be cut back by.
        self.limit: int | None = None  # A position at which it must pause, to have its cache filled anew.
        self.long_rope = False
        self._overrun = 0  # Positions that the state has passed beyond `held`. Below 0, it has been taken back.
        self._saved: tuple[int, list[Tensor]] | None = None  # `held` and the states, as a launch under a grammar began.
        self._tapped, self._tapping = 0, False  # Positions before `held` that are in `taps`; whether more will be.
        self._end = len(job.prompt) + job.max_tokens - 1  # The last token needs no step of its own.
        self._ready = len(job.prompt)  # The tokens before this have had their records.
        self._scored_to = self._ready  # And their log-probabilities, where any are wanted.
        self._unread: list[Record] = []
        self._scores: list[Logprobs] = []
        self._prompt_scores: list[Logprobs] = []
        self._clock = Clock()
        self._logits = logits
        scored = job.logprobs is not None or job.prompt_logprobs is not None
        self._recent = torch.empty(_LOGPROB_POSITIONS, vocab, device=device) if scored else None
        self._first = self._written = held  # Where the latest launch began, and how far it has come.
        self._buffers = [SequenceBuffers(job, vocab, cache.device) for cache in self.extent.caches]
        self.logit_shares: list[Tensor] = []  # Where each rank puts the launch's logits, if any are wanted.
        self._constraint = Constraint(job.grammar, job.max_tokens) if job.grammar else None
        self._masked = False  # The next token is to be sampled under the grammar's mask.
        if self._constraint:
            self.tokens += (opening := self._constraint.start())
            self.strayed, self._masked = True, not opening

    @property
    def cache(self) -> Tensor:
        return self.extent.caches[0]

    @property
    def done(self) -> bool:
        return self.held == self._end or self.error is not None

    @property
    def stopped(self) -> bool:
        return self.done or self.held in (self.limit, self.extent.capacity)

    @property
    def state_is_held(self) -> bool:
        """Whether any recurrent state has passed just the tokens that are held."""
        return not self._overrun

    def launch_arguments(self, records: int, max_positions: int, drafts: bool) -> list[arguments.Sequence]:
        """Each rank's, for the next launch. `records` is the address of MAX_POSITIONS zeroed words of host memory."""
        job, sampling, self._first = self.job, self.job.sampling, self.held
        if self._constraint:
            mask = self._constraint.mask() if self._masked else None
            for buffers in self._buffers:
                if self.strayed:
                    buffers.rewrite(self.tokens[len(job.prompt) :])
                buffers.set_mask(mask)
            self.strayed = False
        steps = _SPECULATING_POSITIONS if job.speculate else MAX_POSITIONS
        logits = None if self._logits is None else self._logits[self.held - self.cached :]
        if self._recent is not None:
            steps, logits = _LOGPROB_POSITIONS, self._recent
        if self._constraint:
            steps = min(steps, self.rewind)
        if self.extent.states and self._constraint:
            steps = min(steps, self._guard_states(self.extent.states))
            logits = None if self._overrun else logits
        first = self._written = self.held + min(self._overrun, 0)
        tapped, self._tapping = min(self._tapped, MAX_STEP_TOKENS) * drafts, drafts
        leader = arguments.Sequence(
            cache=self.cache.data_ptr(),
            **self._buffers[0].addresses(),
            draft_cache=address(self.extent.attached) if drafts else None,
            taps=address(self.taps) if drafts else None,
            logits=address(logits),
            records=records,
            seed=sampling.seed,
            first=first,
            end=min(self._end, self.limit or self._end, self.extent.capacity, first + min(steps, max_positions)),
            known=len(self.tokens),
            predicted=len(job.prediction),
            tapped=tapped,
            vocab=job.vocab,
            top_k=min(sampling.top_k, job.vocab),
            temperature=sampling.temperature and max(sampling.temperature, _LEAST_TEMPERATURE),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=max(sampling.repetition_penalty, _LEAST_PENALTY),
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            eos=(*sorted(job.eos), *[-1] * arguments.MAX_EOS)[: arguments.MAX_EOS],
            long_rope=self.long_rope,
        )
        self.logit_shares = [] if logits is None else [logits[: leader.end - first]]
        return [leader, *(self._follower(leader, rank) for rank in range(1, len(self._buffers)))]

    def _follower(self, leader: arguments.Sequence, rank: int) -> arguments.Sequence:
        """Only the first rank drafts and reports."""
        own, cache = arguments.Sequence.from_buffer_copy(leader), self.extent.caches[rank]
        if self.logit_shares:
            self.logit_shares.append(torch.empty_like(self.logit_shares[0], device=cache.device))
            own.logits = address(self.logit_shares[rank])
        for name, value in self._buffers[rank].addresses().items():
            setattr(own, name, value)
        own.cache, own.stats, own.draft_cache, own.taps, own.records = cache.data_ptr(), None, None, None, None
        return own

    def _guard_states(self, states: list[Tensor]) -> int:
        """The most positions for the next launch.

        A state that has passed a refused token goes back to where that launch began, and is fed the others again.
        """
        if self._overrun > 0:
            assert self._saved
            for state, saved in zip(states, self._saved[1], strict=True):
                state.copy_(saved)
            self._overrun, self._tapped = self._saved[0] - self.held, 0
        if self._overrun:
            return -self._overrun
        self._saved = self.held, [state.clone() for state in states]
        return _REWINDABLE_POSITIONS

    def add(self, records: list[Record], launch_ended: bool) -> None:
        fed_again, held = min(len(records), max(0, -self._overrun)), self.held
        self._tapped += fed_again * self._tapping
        for record in records[fed_again:]:
            if self.done or self.strayed:  # The kernel went past something that only the host knows.
                break
            try:
                self._add(record)
            except MonokernelError as error:
                self.error = error
        self._written += len(records)
        self.extent.filled, self.extent.reached = self.held, max(self.extent.reached, self._written)
        if self.extent.states:
            self._overrun += len(records) - (self.held - held)
        if launch_ended and self._recent is not None:
            self._score(self._recent[: self.held - self._first, : self.job.vocab])

    def take(self) -> Tokens | None:
        """The new tokens that are ready, if any."""
        count = len(self._unread) - (0 if self._recent is None else self._ready - self._scored_to)
        if not count:
            return None
        records, self._unread, scores, self._scores = self._unread[:count], self._unread[count:], self._scores, []
        of_prompt, self._prompt_scores = self._prompt_scores, []
        first = self._ready - len(self._unread) - count
        ids, verdicts = self.tokens[first : first + count], [record.verdict for record in records]
        return Tokens(ids, self._clock.convert(records), self.cached, scores, verdicts, of_prompt)

    def _add(self, record: Record) -> None:
        if record.token is None:
            overflow = self.cache.dtype == torch.float16
            hint = "; FP16 may have overflowed, so try a BF16 checkpoint" if overflow else ""
            raise BackendError(f"the model gave NaN or infinite logits at position {self.held + 1}{hint}")
        if self.held + 1 == len(self.tokens):  # Until then, the next token was already known.
            settled = self._constraint.settle(record.token) if self._constraint else [record.token]
            self.tokens += settled
            if settled != [record.token]:
                self.strayed, record = True, record._replace(verdict=Verdict())
            self._masked = not settled
            if self._masked:
                return
        self.held += 1
        self._tapped = self._tapped + 1 if self._tapping else 0
        if self.held < len(self.job.prompt):
            return
        # Tokens that a grammar forces need no step before they are read, unless for their log-probabilities.
        ready = len(self.tokens) if self.job.logprobs is None else self.held + 1
        for index in range(self._ready, ready):
            self._unread.append(record if index == self.held else record._replace(verdict=Verdict(True)))
        self._ready = ready
        if self.tokens[ready - 1] in self.job.eos or ready > self._end:
            self._end = self.held

    def _score(self, logits: Tensor) -> None:
        """`logits` has a row for each position of the launch that ended."""
        job, first = self.job, self._first
        in_prompt = max(0, min(len(job.prompt) - 1 - first, len(logits)))
        following = self.tokens[first + 1 : first + 1 + len(logits)]
        if job.prompt_logprobs is not None and in_prompt:
            self._prompt_scores += logprobs(logits[:in_prompt], following[:in_prompt], job.prompt_logprobs)
        if job.logprobs is not None and in_prompt < len(logits):
            self._scores += logprobs(logits[in_prompt:], following[in_prompt:], job.logprobs)
        self._scored_to = self._ready
