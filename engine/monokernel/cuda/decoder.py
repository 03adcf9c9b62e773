"""One launch of the decode kernel: starts it, reads its tokens while it runs, and stops it."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import Job
from ..errors import BackendError, DeviceLostError
from .arguments import FAULT_WEIGHTS, MOST_EOS, NO_TOKEN, Launch
from .packing import PackedModel
from .plan import TOKEN_BITS, Plan
from .profile import Profile
from .runtime import Runtime
from .source import decode_program

MOST_STEPS = 4096
CLOCK_WRAP_NS = 1 << (64 - TOKEN_BITS)
_POLL_SECONDS = 1e-4
_LEAST_TEMPERATURE, _LEAST_PENALTY = 1e-15, 1e-15  # Their quotients must stay finite in FP32.
# A display driver kills kernels after about two seconds, and the screen is still while one runs.
_BUDGET_NS, _BUDGET_WITH_WATCHDOG_NS = 1_000_000_000, 100_000_000


@dataclass(frozen=True)
class Steps:
    """The tokens of `count` steps at most, the first of which take `inputs` and the rest the token just chosen."""

    inputs: Sequence[int]
    position: int  # Of the first input.
    count: int
    cache: Tensor
    seen: Tensor | None = None  # int32 [vocab], which the kernel keeps up to date.
    logits: Tensor | None = None  # float32 [count, vocab], to be filled.


class Decoder:
    def __init__(self, model: PackedModel, plan: Plan, rope: Tensor, runtime: Runtime) -> None:
        device = runtime.device
        self._model, self._plan, self._rope, self._runtime = model, plan, rope, runtime
        self._kernel = runtime.compile(decode_program(plan))
        self._windows = torch.tensor(plan.spec.windows, dtype=torch.int32, device=device)
        self._mail = torch.zeros(plan.mail_bytes, dtype=torch.uint8, device=device)
        self._inputs = torch.zeros(MOST_STEPS, dtype=torch.int32, device=device)
        self._staged = runtime.host_memory(MOST_STEPS, torch.int32)
        self._records = runtime.host_memory(MOST_STEPS + 1, torch.int64).numpy().view("uint64")  # The last stays 0.
        self._flags = runtime.host_memory(2, torch.int64).numpy()  # Stop, and fault.
        self.budget_ns = _BUDGET_WITH_WATCHDOG_NS if plan.gpu.watchdog else _BUDGET_NS
        self._trace = torch.zeros(
            plan.blocks, plan.trace_marks if plan.traced else 0, 4, dtype=torch.int32, device=device
        )

    def last_profile(self) -> Profile:
        """Of a traced build's latest step."""
        return Profile.from_trace(self._trace)

    def run(self, job: Job, steps: Steps) -> Generator[list[tuple[int, int]], None, None]:
        """Yields each step's (token, the GPU's nanoseconds) as they come. The kernel has ended when this does.

        It ends early at an end token, on a cancel, or when the launch has had its time.
        """
        self._launch(job, steps)
        read = 0
        try:
            while True:
                ended, first = self._idle(), read
                while self._records[read]:
                    read += 1
                records = [
                    ((record & NO_TOKEN) - 1, record >> TOKEN_BITS) for record in self._records[first:read].tolist()
                ]
                if good := [record for record in records if record[0] != NO_TOKEN - 1]:
                    yield good
                if len(good) < len(records):
                    hint = (
                        "; FP16 may have overflowed, so try a BF16 checkpoint" if self._plan.dtype == "float16" else ""
                    )
                    raise BackendError(
                        f"the model gave NaN or infinite logits at position {steps.position + read}{hint}"
                    )
                if ended or job.cancelled.is_set():
                    return
                time.sleep(_POLL_SECONDS)
        finally:
            self._flags[0] = 1
            while not self._idle():
                time.sleep(0)

    def _launch(self, job: Job, steps: Steps) -> None:
        model, sampling, given = self._model, job.sampling, len(steps.inputs)
        if not 0 < given <= steps.count <= min(MOST_STEPS, len(self._rope) - steps.position):
            raise ValueError(f"{steps.count} steps with {given} inputs don't fit from position {steps.position}")
        self._records[:] = 0
        self._flags[:] = 0
        self._staged.numpy()[:given] = steps.inputs
        self._inputs[:given].copy_(self._staged[:given], non_blocking=True)
        self._mail.zero_()
        tensors = {
            "streams": model.streams,
            "vectors": model.vectors,
            "final_norm": model.final_norm,
            "embedding": model.embedding,
            "rope": self._rope,
            "windows": self._windows,
            "cache": steps.cache,
            "mail": self._mail,
            "inputs": self._inputs,
            "seen": steps.seen,
            "logits": steps.logits,
            "trace": self._trace,
        }
        self._kernel(
            Launch(
                **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
                records=self._records.ctypes.data,
                stop=self._flags.ctypes.data,
                fault=self._flags[1:].ctypes.data,
                seed=sampling.seed,
                budget_ns=self.budget_ns,
                context=len(self._rope),
                position=steps.position,
                steps=steps.count,
                given=given,
                vocab=min(job.vocab, self._plan.spec.vocab),
                top_k=min(sampling.top_k, job.vocab),
                temperature=sampling.temperature and max(sampling.temperature, _LEAST_TEMPERATURE),
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                repetition_penalty=max(sampling.repetition_penalty, _LEAST_PENALTY),
                presence_penalty=sampling.presence_penalty,
                frequency_penalty=sampling.frequency_penalty,
                eos=(*sorted(job.eos), *[-1] * MOST_EOS)[:MOST_EOS],
            )
        )

    def _idle(self) -> bool:
        try:
            return self._runtime.idle()
        except DeviceLostError as error:
            block, fault = divmod(int(self._flags[1]), 1 << 32)
            if not fault:
                raise
            missing = "its weights" if fault == FAULT_WEIGHTS else "a hand-off"
            raise DeviceLostError(f"the kernel gave up: block {block} waited too long for {missing}") from error
