"""One build of the decode kernel: starts a launch, passes on its tokens while it runs, and stops it."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from ...errors import DeviceLostError
from ...reference.cache import context_of
from ..ngram.proposer import NOMINAL_THRESHOLDS, Thresholds
from .arguments import FAULT_EXCHANGE, FAULT_SHARED_MEMORY, FAULT_WEIGHTS, Launch
from .packing import PackedModel
from .plan import Plan
from .profile import Profile, stages_of
from .records import Record
from .runtime import Runtime
from .sequence import MAX_POSITIONS, Sequence
from .source import decode_program

POLL_SECONDS = 1e-4
# A display driver kills kernels after about two seconds, and the screen is still while one runs.
_BUDGET_NS, _BUDGET_WITH_WATCHDOG_NS = 1_000_000_000, 100_000_000
_FAULTS = {
    FAULT_EXCHANGE: "waited too long for an exchange",
    FAULT_WEIGHTS: "waited too long for its weights",
    FAULT_SHARED_MEMORY: "found its shared memory at an unexpected address; use --backend pytorch",
}


class Decoder:
    def __init__(
        self,
        model: PackedModel,
        plan: Plan,
        rope: Tensor,
        runtime: Runtime,
        tensors: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`tensors` are more fields of a launch: the n-gram table, and a drafter's."""
        device, multi = runtime.device, plan.step_tokens > 1
        self.plan, self.step_tokens = plan, plan.step_tokens
        self.running: list[Sequence] = []  # The running launch's.
        self.budget_ns = _BUDGET_WITH_WATCHDOG_NS if plan.gpu.watchdog else _BUDGET_NS
        self.pass_threshold = plan.tuning.pass_threshold
        self._runtime, self._stages = runtime, stages_of(plan.spec)
        self._kernel = runtime.compile(decode_program(plan))
        # A sequence's records end with one that stays 0.
        records = runtime.host_memory(plan.step_tokens * (MAX_POSITIONS + 1), torch.int64)
        self._records = records.numpy().view("uint64").reshape(plan.step_tokens, -1)
        self._read: list[int] = []
        self._flags = runtime.host_memory(2, torch.int64).numpy()  # Stop, and fault.
        self.mailboxes = torch.zeros(plan.mailbox_bytes, dtype=torch.uint8, device=device)  # They may be moved.
        self._tensors = {
            "streams": model.streams,
            "vectors": model.vectors,
            "final_norm": model.final_norm,
            "embedding": model.embedding,
            "rope": rope,
            "windows": torch.tensor(plan.spec.windows, dtype=torch.int32, device=device),
            "node_logits": torch.empty(plan.step_tokens * multi, plan.spec.vocab, device=device),
            "draft_log": torch.empty(plan.draft_log_bytes, dtype=torch.uint8, device=device),
            "routed": model.routed,
            "trace": torch.zeros(plan.blocks, plan.trace_marks * plan.traced, 4, dtype=torch.int32, device=device),
            **(tensors or {}),
        }

    def last_profile(self) -> Profile:
        """Of a traced build's latest step."""
        return Profile.from_trace(self._tensors["trace"], self._stages)

    def start(
        self,
        sequences: list[Sequence],
        thresholds: Thresholds = NOMINAL_THRESHOLDS,
        step_tokens: int | None = None,
        max_positions: int = MAX_POSITIONS,
    ) -> None:
        """The launch ends by itself once a sequence ends or moves `max_positions` positions, or it has had its time."""
        launch = Launch(
            **{name: tensor.data_ptr() for name, tensor in self._tensors.items()},
            mailboxes=self.mailboxes.data_ptr(),
            stop=self._flags.ctypes.data,
            fault=self._flags[1:].ctypes.data,
            budget_ns=self.budget_ns,
            step_tokens=step_tokens or self.step_tokens,
            opening_threshold=thresholds.opening,
            draft_threshold=thresholds.each,
            later_threshold=thresholds.later,
            pass_threshold=self.pass_threshold,
            count=len(sequences),
        )
        spare = launch.step_tokens - len(sequences) if self.plan.drafter else 0  # The places that drafts can take.
        drafting = [sequence for sequence in sequences if sequence.taps is not None][:spare]
        launch.draft_depth = spare // max(1, len(drafting))
        for index, sequence in enumerate(sequences):
            records, drafts = self._records[index].ctypes.data, sequence in drafting
            argument = sequence.argument(records, max_positions, drafts)
            argument.context = context_of(self.plan.spec, sequence.cache)
            launch.sequences[index] = argument
            launch.drafting |= drafts << index
            launch.first_drafting |= (argument.tapped > 0) << index
            if (
                not argument.first < argument.end <= argument.context
                or not index < launch.step_tokens <= self.step_tokens
            ):
                raise ValueError(f"sequence {index}, at positions {argument.first} to {argument.end}, does not fit")
        self._records[: len(sequences)] = 0
        self._flags[:] = 0
        self.mailboxes.zero_()
        self._kernel(launch)
        self.running, self._read = sequences, [0] * len(sequences)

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
        for sequence, records in zip(sequences, fresh, strict=True):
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

    def _idle(self) -> bool:
        try:
            return self._runtime.idle()
        except DeviceLostError as error:
            block, fault = divmod(int(self._flags[1]), 1 << 32)
            if not fault:
                raise
            raise DeviceLostError(f"the kernel timed out: block {block} {_FAULTS[fault]}") from error
