"""One request's turn on the device: tokens become text, and the whole is timed."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping

from ..backends.base import Backend, ForeignSpec, Job, Tokens, Verdict
from ..errors import MonokernelError
from ..model.spec import ModelSpec
from ..request import Delta, FinishReason, Logprobs, Result, ToolCall
from ..text.answer import Answer
from .info import Info, speculation_note
from .stream import DeltaQueue


class Generation:
    """Implements `scheduler.Turn`."""

    party: object = None
    setup: Callable[[], None] | None = None  # Runs on the device before the clock starts.

    def __init__(
        self,
        backend: Backend,
        job: Job,
        answer: Answer,
        spec: ModelSpec | ForeignSpec,
        info: Info,
        notes: tuple[str, ...],
        stop_tokens: Mapping[int, str],
    ) -> None:
        """`stop_tokens` are the stop strings that spell a special token, by its id."""
        self._notes, self._stop_tokens = notes, stop_tokens
        self._prompt_logprobs: tuple[Logprobs, ...] = ()
        self.deltas = DeltaQueue()
        self._backend, self._job, self._answer, self._spec, self._info = backend, job, answer, spec, info
        answer.begin(job.prompt)
        self._text: list[str] = []
        self._ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._steps, self._within_step = 0, False
        self._predicted = {True: 0, False: 0}  # Drafts from the prediction, by whether they were accepted.
        self._batches: Generator[Tokens, None, None] | None = None
        self._cached = 0
        self._queued_at = time.perf_counter()
        self._started_at = self._first_at = self._last_at = 0.0
        self._first_batch_seconds = 0.0

    def advance(self) -> bool:
        if self._batches is None:
            if self.setup:
                self.setup()
            self._started_at = time.perf_counter()
            self.deltas.started = True
            self._batches = self._backend.decode(self._job)
        more = False
        try:
            if not self._job.cancelled.is_set() and (batch := next(self._batches, None)):
                self._deliver(batch)
                more = not self._answer.stopped
        finally:
            if not more:
                self._batches.close()
        return more

    def interrupt(self) -> None:
        self._job.cancelled.set()

    def finish(self, error: MonokernelError | None) -> None:
        if error:
            self.deltas.fail(error)
            return
        self._text.append(rest := self._answer.finish(cut_short=self._finish_reason() != "stop"))
        self.deltas.put(Delta(rest, (), (), result=self._result(), events=self._answer.writer.take()))

    def _deliver(self, batch: Tokens) -> None:
        if not batch.ids:
            self.deltas.advance(min(batch.prefilled, len(self._job.prompt)))
            return
        text, count = self._answer.push(batch.ids)
        if not count:
            return
        times = tuple(moment - self._started_at for moment in batch.times[:count])
        verdicts = batch.verdicts[:count] or [Verdict()] * count
        drafted = tuple(verdict.drafted for verdict in verdicts)
        ids, scores, events = tuple(batch.ids[:count]), tuple(batch.logprobs[:count]), self._answer.writer.take()
        delta = Delta(text, ids, times, scores, None, drafted, events, tuple(batch.prompt_logprobs))
        self._last_at = time.perf_counter()
        if not self._ids:
            self._first_at, self._first_batch_seconds, self._cached = self._last_at, times[-1] - times[0], batch.cached
            self._prompt_logprobs = delta.prompt_logprobs
        self._text.append(text)
        self._ids += delta.token_ids
        self._logprobs += delta.logprobs
        self._steps, self._within_step = self._steps + drafted.count(False), drafted[-1]
        for verdict in verdicts:  # Counted as they come: at the end the reader would wait for it.
            self._predicted[verdict.drafted] += verdict.predicted
        self.deltas.put(delta)

    def _result(self) -> Result:
        # Tokens that arrived together with the first took time too, which only the device's clock saw.
        seconds = self._last_at - self._first_at + self._first_batch_seconds
        rate = (len(self._ids) - 1) / seconds if len(self._ids) > 1 and seconds > 0 else None
        peak = self._info.peak_bandwidth
        # A step's last token was not drafted, unless a stop string cut the step short.
        steps = self._steps + self._within_step
        reads = len(self._ids) if speculation_note(self._info.backend, self._info.one_pass) else steps
        blocks = self._answer.writer.blocks
        stop_token = self._stop_tokens.get(self._ids[-1]) if self._ids else None
        return Result(
            text="".join(self._text),
            reasoning="".join(block.text for block in blocks if block.kind == "reasoning"),
            content="".join(block.text for block in blocks if block.kind == "text"),
            tool_calls=tuple(ToolCall(block.name, block.text) for block in blocks if block.kind == "call"),
            blocks=tuple(blocks),
            stop_string=self._answer.writer.stops.matched or stop_token,
            prompt_logprobs=self._prompt_logprobs,
            notes=self._notes,
            token_ids=tuple(self._ids),
            finish_reason=self._finish_reason(),
            prompt_tokens=len(self._job.prompt),
            cached_tokens=self._cached,
            seed=self._job.sampling.seed,
            backend=self._info.backend,
            device=self._info.device,
            queued_ms=1000 * ((self._started_at or time.perf_counter()) - self._queued_at),
            first_token_ms=1000 * (self._first_at - self._started_at) if self._ids else None,
            tokens_per_second=rate,
            bandwidth_share=self._bytes_per_step() * (reads - 1) / seconds / peak if rate and peak else None,
            logprobs=tuple(self._logprobs),
            speculated=self._job.speculate,
            steps=steps,
            accepted_prediction_tokens=self._predicted[True],
            rejected_prediction_tokens=self._predicted[False],
        )

    def _finish_reason(self) -> FinishReason:
        if self._answer.stopped or (self._ids and self._ids[-1] in self._job.eos):
            return "stop"
        return "cancelled" if self._job.cancelled.is_set() and len(self._ids) < self._job.max_tokens else "length"

    def _bytes_per_step(self) -> float:
        """The weights, and the mean of the keys and values that the timed steps read."""
        spec, first, steps = self._spec, len(self._job.prompt), len(self._ids) - 1
        assert isinstance(spec, ModelSpec), "no other has a peak bandwidth"
        mixers = Counter((layer.mixer.window, layer.mixer.cached_values) for layer in spec.layers)
        attended = sum(
            layers * values * (_attended_before(first + steps, window) - _attended_before(first, window))
            for (window, values), layers in mixers.items()
        )
        value_bytes = 1 if spec.kv_format else 4 if self._info.dtype == "float32" else 2
        return self._info.weight_bytes_per_token + attended / steps * value_bytes


def _attended_before(position: int, window: int) -> int:
    """The positions that one layer attends to, summed over the steps before `position`."""
    growing = min(position, window or position)
    return growing * (growing + 1) // 2 + (position - growing) * window
