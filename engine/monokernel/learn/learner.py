"""A run of learning: rounds of writing, training and scoring, within a budget of time."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch
import torch.nn.functional as F

from ..backends.pytorch.backend import device_name, working_dtype
from ..errors import BackendError
from ..options import Progress
from ..weights.drafter import DrafterWeights
from ..weights.drafter_files import Training
from .code import SourceFile
from .corpus import Corpus, channel_sizes
from .destination import Destination
from .plan import LIMITS, free_bytes, plan_memory
from .score import HeldOut, Score
from .scripts import Scriptwriter
from .student import Sizes, Student, drafter_shape
from .subject import Subject
from .target import BatchedModel
from .trainer import Trainer
from .writer import Writer

_SCRIPTS_A_SLOT, _MOST_SCRIPTS = 64, 16_384
_CALIBRATION_STEPS = 48  # After the shared opening.
_FIRST_TRAINING_STEPS = 3
_ROUND_SECONDS, _SAVE_SECONDS = 10.0, 60.0
# Text is worth most early, when it can still be trained on several times. These are shares of a round,
_FILLING_SHARE, _REFRESHING_SHARE = 0.85, 0.4
# and these of the budget: the most that goes to writing, where writing ends, and where the learning rate falls.
_WRITING_BUDGET, _WRITING_END, _DECAY = 0.5, 0.8, 0.4
_EPOCHS = 6  # Writing stops where the rest of the budget would train on each token this often.


@dataclass(frozen=True)
class Report:
    seconds: float
    written_tokens: int
    writing_seconds: float
    trained_tokens: int  # Each counts as often as it was trained on.
    training_seconds: float
    score: Score


class Learner:
    def __init__(
        self,
        subject: Subject,
        destination: Destination,
        seconds: float,
        code: Sequence[SourceFile] = (),
        asked: Sequence[str] = (),
        memory_share: float = 1.0,
        clock: Callable[[], float] = time.perf_counter,
        progress: Progress | None = None,
    ) -> None:
        """`asked` are users' questions to learn from. It takes `memory_share` of the device's free memory at most."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        spec, limits, earlier = subject.weights.spec, LIMITS[device.type], destination.earlier
        self._subject, self._destination, self._budget = subject, destination, seconds
        self._clock = clock
        self.spec = earlier.weights.spec if earlier else drafter_shape(spec, limits.row)
        self.device = device_name(device)
        # Most CPUs multiply far faster in FP32.
        dtype = getattr(torch, working_dtype(spec.dtype, device) if device.type == "cuda" else "float32")
        self._training_dtype = getattr(torch, working_dtype("bfloat16", device) if device.type == "cuda" else "float32")

        scriptwriter = Scriptwriter(subject.codec, Random())
        self._shared = shared = scriptwriter.shared
        free = int(memory_share * free_bytes(device))
        self.plan = plan = plan_memory(spec, self.spec, shared, limits, free, dtype.itemsize)
        self._model = model = BatchedModel(subject.weights, device, dtype, plan.packed, progress)
        self.note = model.note
        count, room = min(_MOST_SCRIPTS, _SCRIPTS_A_SLOT * plan.slots), (plan.length - shared) * 2 // 5
        first, later = scriptwriter.write(plan.slots, room, code), scriptwriter.write(count, room, code, asked)
        sizes = {"length": plan.length, "shared": shared}
        self._writer = Writer(model, subject.codec.tokenizer, subject.eos, first, later, self.spec.taps, **sizes)

        self.best: Score | None = None
        self.earlier_score: Score | None = None  # Of the drafter that it goes on from, on this run's text.
        self.saved = False
        self._unsaved: tuple[DrafterWeights, Training] | None = None
        self._scored_steps: int | None = None  # None until there is a trainer.
        self._writing = self._training = self._saved_at = 0.0
        self._token_seconds = 0.0  # Of training, in the last round.
        self._trained_tokens, self._started = 0, clock()

    @property
    def seconds(self) -> float:
        return self._clock() - self._started

    def finish(self) -> None:
        """Saves the best drafter so far, whether or not the work ran to its end."""
        if self._scored_steps is not None and self._trainer.steps > self._scored_steps:
            self._score()
        self._save()

    def work(self) -> Iterator[Report | None]:
        """Yields after each step, with a report after each round.

        The first round is as short as can be and does all that the others do, so that a fault shows at once.
        """
        yield from self._begin()
        yield from self._train(0.0, _FIRST_TRAINING_STEPS)
        before, self._token_seconds = self.seconds, 0.0  # Those steps were mostly setting up.
        report = self._score()
        length = min(max(_ROUND_SECONDS, 10 * (self.seconds - before)), self._budget / 4)
        self._save()
        yield report
        while (start := self.seconds) < self._budget:
            share = _FILLING_SHARE if self._corpus.steps < self._corpus.capacity else _REFRESHING_SHARE
            allowed = min(self._writing_share() * self._budget - self._writing, _WRITING_END * self._budget - start)
            yield from self._write(start + min(share * length, allowed))
            yield from self._train(min(start + length, self._budget))
            report = self._score()
            if self.seconds - self._saved_at > _SAVE_SECONDS:
                self._save()
            yield report

    def _writing_share(self) -> float:
        writing_rate = self._corpus.steps * self.plan.slots / self._writing
        return min(_WRITING_BUDGET, 1 / (1 + _EPOCHS * writing_rate * self._token_seconds))

    def _begin(self) -> Iterator[None]:
        """Measures the channels on the first steps, writes the first row, and sets a part of it aside for scoring."""
        model, earlier, row = self._model, self._destination.earlier, self.spec.layer.attention.window
        first = []
        for _ in range(min(self._shared + _CALIBRATION_STEPS, row)):
            taps, records = self._writer.step()
            first.append((taps.bfloat16(), records.clone()))
            yield
        sample = torch.cat([taps for taps, _ in first[-_CALIBRATION_STEPS:]])
        tap_sizes, output_sizes = channel_sizes(sample), channel_sizes(model.normed(sample[:, -1]))
        self._corpus = Corpus(tap_sizes, self.plan.slots, self.plan.capacity, row, model.spec.vocab)
        for step in first:
            self._corpus.append(*step)
        del first, sample
        self._writing = self.seconds
        yield from self._write(0.0, row - self._corpus.steps)
        self._held_out = HeldOut(self._corpus.held_out(), self._subject.codec.tokenizer.token_bytes)

        embedded = F.rms_norm(
            model.embedding[: self.spec.vocab].float(), [self.spec.hidden], eps=self.spec.layer.rms_eps
        )
        sizes = Sizes(tap_sizes.flatten(), channel_sizes(embedded), output_sizes)
        student = Student(self.spec, model.embedding, sizes, self._training_dtype)
        self._trainer = Trainer(student, model, tap_sizes, earlier.training.steps if earlier else 0)
        if earlier:
            student.resume(earlier.weights)
            known = torch.zeros_like(self._corpus.counts).index_fill_(0, earlier.weights.target_ids.to(model.device), 4)
            self._corpus.counts += known
            self._trainer.choose_vocabulary(known)
            self.best = self.earlier_score = self._held_out.score(self._trainer, self.plan.rows)
        self._trainer.choose_vocabulary(self._corpus.counts)
        self._scored_steps = 0

    def _write(self, until: float, fewest: int = 0) -> Iterator[None]:
        start, least = self.seconds, self._corpus.steps + fewest
        while self._corpus.steps < least or self.seconds < until:
            self._corpus.append(*self._writer.step())
            yield
        self._corpus.list_rows()  # It waits for the device.
        self._writing += self.seconds - start

    def _train(self, until: float, fewest: int = 1) -> Iterator[None]:
        start, least, tokens = self.seconds, self._trainer.steps + fewest, self._trained_tokens
        self._trainer.choose_vocabulary(self._corpus.counts)
        while self._trainer.steps < least or self.seconds < until:
            rows = self._corpus.draw(self.plan.rows)
            self._trainer.step(rows, min(1.0, max(0.01, 1 - self.seconds / self._budget) / _DECAY))
            self._trained_tokens += rows.records[..., 0].numel()
            if rows.records.is_cuda:
                torch.cuda.synchronize()  # Or the host would queue many steps, and the schedule would run behind.
            yield
        self._training += self.seconds - start
        self._token_seconds = (self.seconds - start) / (self._trained_tokens - tokens)

    def _score(self) -> Report:
        trainer, earlier = self._trainer, self._destination.earlier
        score, self._scored_steps = self._held_out.score(trainer, self.plan.rows), trainer.steps
        if not all(gain.isfinite().all() for gain in trainer.student.gains.values()):
            raise BackendError("Training met a value that is not a number; the drafter last saved is as it was")
        if self.best is None or score.tokens_per_step >= self.best.tokens_per_step:
            before = earlier.training if earlier else Training()
            training = Training(before.seconds + self.seconds, before.steps + trainer.steps, score.tokens_per_step)
            self.best, self._unsaved = score, (trainer.export(str(self._destination.folder)), training)
        written = self._corpus.steps * self.plan.slots
        return Report(self.seconds, written, self._writing, self._trained_tokens, self._training, score)

    def _save(self) -> None:
        if self._unsaved:
            self._destination.save(*self._unsaved)
            self.saved, self._unsaved = True, None
        self._saved_at = self.seconds
