"""One build of the decode kernel: starts a launch on every rank, passes on its tokens while it runs, and stops it."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from ...errors import DeviceLostError
from ...reference.cache import context_of
from ..ngram.proposer import NOMINAL_THRESHOLDS, Thresholds
from .arguments import FAULT_EXCHANGE, FAULT_RANK, FAULT_SHARED_MEMORY, FAULT_WEIGHTS, Launch, by_card
from .link import Inboxes
from .plan import Plan
from .profile import Profile, stages_of
from .ranks import Rank, Ranks
from .records import Record
from .sequence import MAX_POSITIONS, Sequence
from .source import decode_program

POLL_SECONDS = 1e-4
# A display driver kills kernels after about two seconds, and the screen is still while one runs.
_BUDGET_NS, _BUDGET_WITH_WATCHDOG_NS = 1_000_000_000, 100_000_000
_FAULTS = {
    FAULT_EXCHANGE: "waited too long for an exchange",
    FAULT_RANK: "waited too long for another rank",
    FAULT_WEIGHTS: "waited too long for its weights",
    FAULT_SHARED_MEMORY: "found its shared memory at an unexpected address; use --backend pytorch",
}


class Decoder:
    def __init__(self, ranks: Ranks, plan: Plan, tensors: Mapping[str, Tensor] | None = None) -> None:
        """`tensors` are more fields of the first rank's launch: the n-gram table, and a drafter's."""
        self.plan, self.step_tokens = plan, plan.step_tokens
        self.running: list[Sequence] = []  # The running launch's.
        self.budget_ns = _BUDGET_WITH_WATCHDOG_NS if plan.gpu.watchdog else _BUDGET_NS
        self.pass_threshold = plan.tuning.pass_threshold
        self._link, self._stages, runtime = ranks.link, stages_of(plan.spec), ranks.first.runtime
        self._kernels = [card.compile(decode_program(plan)) for card in ranks.link.cards]
        # A sequence's records end with one that stays 0.
        records = runtime.host_memory(plan.step_tokens * (MAX_POSITIONS + 1), torch.int64)
        self._records = records.numpy().view("uint64").reshape(plan.step_tokens, -1)
        self._read: list[int] = []
        self._flags = runtime.host_memory(1 + plan.ranks, torch.int64).numpy()  # Stop, and each rank's fault.
        # Each rank's. They may be moved.
        self.mailboxes = [torch.zeros(plan.mailbox_bytes, dtype=torch.uint8, device=each) for each in ranks.devices]
        self._inboxes = Inboxes(ranks.link, plan) if plan.ranks > 1 else None
        self._tensors = [_tensors_of(rank, plan) for rank in ranks]
        self._tensors[0] |= tensors or {}

    def last_profile(self) -> Profile:
        """Of a traced build's latest step, on the first rank."""
        return Profile.from_trace(self._tensors[0]["trace"], self._stages)

    def start(
        self,
        sequences: list[Sequence],
        thresholds: Thresholds = NOMINAL_THRESHOLDS,
        step_tokens: int | None = None,
        max_positions: int = MAX_POSITIONS,
    ) -> None:
        """The launch ends by itself once a sequence ends or moves `max_positions` positions, or it has had its time."""
        launches = [
            Launch(
                **{name: tensor.data_ptr() for name, tensor in tensors.items()},
                mailboxes=self.mailboxes[rank].data_ptr(),
                stop=self._flags.ctypes.data,
                fault=self._flags[1 + rank :].ctypes.data,
                budget_ns=self.budget_ns,
                step_tokens=step_tokens or self.step_tokens,
                opening_threshold=thresholds.opening,
                draft_threshold=thresholds.each,
                later_threshold=thresholds.later,
                pass_threshold=self.pass_threshold,
                count=len(sequences),
            )
            for rank, tensors in enumerate(self._tensors)
        ]
        first = launches[0]
        spare = first.step_tokens - len(sequences) if self.plan.drafter else 0  # The places that drafts can take.
        drafting = [sequence for sequence in sequences if sequence.taps is not None][:spare]
        first.draft_depth = spare // max(1, len(drafting))
        for index, sequence in enumerate(sequences):
            records, drafts = self._records[index].ctypes.data, sequence in drafting
            context = context_of(self.plan.spec, sequence.cache)
            of_ranks = sequence.launch_arguments(records, max_positions, drafts)
            for launch, argument in zip(launches, of_ranks, strict=True):
                argument.context = context
                launch.sequences[index] = argument
            first.drafting |= drafts << index
            first.first_drafting |= (first.sequences[index].tapped > 0) << index
            if not argument.first < argument.end <= context or not index < first.step_tokens <= self.step_tokens:
                raise ValueError(f"sequence {index}, at positions {argument.first} to {argument.end}, does not fit")
        self._records[: len(sequences)] = 0
        self._launch(launches)
        self.running, self._read = sequences, [0] * len(sequences)

    def _launch(self, launches: list[Launch]) -> None:
        self._flags[:] = 0
        for mailboxes in self.mailboxes:
            mailboxes.zero_()
        if self._inboxes:
            self._inboxes.zero()
            self._link.start_together()
            for rank, launch in enumerate(launches):
                launch.link = self._inboxes.argument(rank)
        # Nothing may come between these: a call that waited for a card already started would wait for ever.
        for kernel, own in zip(self._kernels, by_card(launches, self.plan.card_ranks), strict=True):
            kernel(own)

    def collect(self) -> list[list[Record]]:
        """Gives each running sequence its new records, and returns them too. Once the launch has ended, none runs."""
        sequences, ended, fresh = self.running, self._idle(), []
        if ended:
            self.running = []
        for index in range(len(sequences)):
            words, first = self._records[index], self._read[index]
            while words[self._read[index]]:
                self._read[index] += 1
            fresh.append([Record.read(word) for word in words[first : self._read[index]].tolist()])
        for sequence, records, count in zip(sequences, fresh, self._read, strict=False):
            if ended:
                self._gather_logits(sequence.logit_shares, count)
            sequence.add(records, ended)
            self._flags[0] |= sequence.strayed
        return fresh

    def stop(self) -> None:
        """Ends any launch after its current step."""
        self._flags[0] = 1
        while self.running:
            self.collect()
            time.sleep(0)

    def run(self, sequences: list[Sequence], step_tokens: int | None = None, strict: bool = True) -> list[Record]:
        """For measurements: launches until the first sequence is done, and returns its records."""
        records = []
        try:
            while self.running or not sequences[0].done:
                if not self.running:
                    self.start(sequences, step_tokens=step_tokens)
                time.sleep(POLL_SECONDS)
                records += self.collect()[0]
        finally:
            self.stop()
        if strict and sequences[0].error:
            raise sequences[0].error
        return records

    def _gather_logits(self, shares: list[Tensor], positions: int) -> None:
        """Each rank has written its own run of the vocabulary. The first one's share gets them all."""
        for rank, share in enumerate(shares[1:], 1):
            own = slice(positions), slice(rank * self.plan.head.rows, (rank + 1) * self.plan.head.rows)
            self._link.copy(shares[0][own], share[own])

    def _idle(self) -> bool:
        try:
            return self._link.idle()
        except DeviceLostError as error:
            faults = {rank: divmod(int(word), 1 << 32) for rank, word in enumerate(self._flags[1:]) if word}
            if not faults:
                raise
            causes = (
                f"{f'rank {rank}, ' * (self.plan.ranks > 1)}block {block} {_FAULTS[fault]}"
                for rank, (block, fault) in faults.items()
            )
            raise DeviceLostError(f"the kernel timed out: {'; '.join(causes)}") from error


def _tensors_of(rank: Rank, plan: Plan) -> dict[str, Tensor]:
    model, device = rank.model, rank.runtime.device
    return {
        "streams": model.streams,
        "vectors": model.vectors,
        "final_norm": model.final_norm,
        "embedding": model.embedding,
        "rope": rank.rope,
        "windows": torch.tensor(plan.spec.windows, dtype=torch.int32, device=device),
        "node_logits": torch.empty(plan.step_tokens * (plan.step_tokens > 1), plan.head.rows, device=device),
        "draft_log": torch.empty(plan.draft_log_bytes, dtype=torch.uint8, device=device),
        "routed": model.routed,
        "trace": torch.zeros(plan.blocks, plan.trace_marks * plan.traced, 4, dtype=torch.int32, device=device),
    }
