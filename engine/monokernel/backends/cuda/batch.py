"""The sequences that decode together. A launch has a fixed set, so one that joins or leaves ends it."""

import time

from ..base import Tokens
from .decoder import POLL_SECONDS, Decoder
from .kernels import Kernels
from .sequence import MAX_POSITIONS, Sequence

_COSTED_AHEAD = 128  # Positions: a launch's draft thresholds are those of a little way into it.
_TURN_POSITIONS = 16  # That a sequence takes at a time, while they must take turns.
_SCORED_POSITIONS, _LONE_SCORED_POSITIONS = 32, 2048  # Of a prompt that the kernel takes, until the others' turn.


class Batch:
    """For one thread. A lone sequence that drafts nothing gets the single-token kernel, which has the longer ring.

    What prefill left of its prompt first goes through the multi-token one, several tokens a step. Until that is built,
    the sequences take turns on the other.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.sequences: list[Sequence] = []
        self._kernels = kernels
        self._current: Decoder = kernels.single

    def pause(self) -> None:
        """Leaves the device idle until the next `wait`."""
        self._current.stop()

    def join(self, sequence: Sequence) -> None:
        self.pause()
        self.sequences.append(sequence)

    def leave(self, sequence: Sequence) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
        if sequence in self._current.running:
            self.pause()

    def wait(self, sequence: Sequence) -> Tokens | None:
        """Its next tokens, or None once it has stopped or is cancelled. The others advance meanwhile."""
        tokens = self._wait(sequence)
        sequence.served_at = time.perf_counter()
        return tokens

    def _wait(self, sequence: Sequence) -> Tokens | None:
        report_at = sequence.held + (_SCORED_POSITIONS if len(self.sequences) > 1 else _LONE_SCORED_POSITIONS)
        while True:
            if self._kernels.built:
                self.pause()
                self._kernels.adopt()
            if not self._current.running:
                self._launch(sequence)
            if self._current.running:
                self._current.collect()
            if (tokens := sequence.take()) or sequence.job.cancelled.is_set():
                return tokens
            if sequence.stopped and sequence not in self._current.running:
                return None
            if report_at <= sequence.held < len(sequence.job.prompt) - 1 and sequence.job.prompt_logprobs is not None:
                return Tokens(prefilled=sequence.held)
            if sequence.stopped:
                self.pause()
            elif self._current.running:
                first_token_due = sequence.held + 1 == len(sequence.job.prompt)
                time.sleep(0 if first_token_due else POLL_SECONDS)

    def _launch(self, awaited: Sequence) -> None:
        wanted = [each for each in self.sequences if not each.stopped and not each.job.cancelled.is_set()]
        single, multi = self._kernels.single, self._kernels.multi
        if not wanted:
            return
        if not multi:
            self._current = single
            turn = _TURN_POSITIONS if len(wanted) > 1 else MAX_POSITIONS
            single.start([awaited if awaited in wanted else wanted[0]], max_positions=turn)
            return
        lone, unfed = len(wanted) == 1 and not wanted[0].job.speculate, len(wanted[0].tokens) - wanted[0].held
        self._current = single if lone and unfed == 1 else multi
        position = sum(each.held for each in wanted) // len(wanted) + _COSTED_AHEAD
        steps = min(unfed, MAX_POSITIONS) if lone and self._current is multi else MAX_POSITIONS
        self._current.start(wanted, self._kernels.costs.at(position, len(wanted)), max_positions=steps)
