"""One run of `learn`, from the model's name to the saved drafter, told in words as it goes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends.failures import explain
from ..options import Progress
from .code import SourceFile
from .destination import Destination
from .learner import Learner, Report
from .score import Score
from .subject import open_subject

Say = Callable[[str], None]
_BACKGROUND_MEMORY = 0.7  # Of what is free. The server needs the rest for long prompts.


@dataclass(frozen=True)
class Lesson:
    model: str
    minutes: float
    weights: str | None = None
    code: Sequence[SourceFile] = ()
    asked: Sequence[str] = ()  # Users' questions.
    revision: str | None = None
    output: Path | None = None
    fresh: bool = False
    compact: bool = False
    served_from: Path | None = None  # The model's folder or file, where this run is in the background of a server.


class Outcome(NamedTuple):
    text: str
    saved: bool
    finished: bool  # Not interrupted.


def give(lesson: Lesson, say: Say, progress: Progress | None = None) -> Outcome:
    torch.seed()  # A second run must write other text than the first.
    try:
        model = lesson.served_from or lesson.model
        subject = open_subject(model, lesson.weights, progress, lesson.revision, name=lesson.model)
        destination = Destination(subject, lesson.output, fresh=lesson.fresh, compact=lesson.compact)
        # A thread's clock stands still while the process is paused, and runs while it waits for a GPU.
        share, clock = (_BACKGROUND_MEMORY, time.thread_time) if lesson.served_from else (1.0, time.perf_counter)
        learner = Learner(subject, destination, 60 * lesson.minutes, lesson.code, lesson.asked, share, clock, progress)
        _introduce(lesson, learner, destination, say)
        finished = _learn(lesson, learner, say)
    except Exception as error:
        raise explain(error)  # noqa: B904 - explain() sets the cause
    return Outcome(_outcome(learner, destination, found=lesson.output is None), learner.saved, finished)


def _introduce(lesson: Lesson, learner: Learner, destination: Destination, say: Say) -> None:
    if learner.note:
        say(learner.note)
    size = f"a drafter of {learner.spec.parameters / 1e6:.1f}M parameters"
    say(f"{lesson.model}: PyTorch on {learner.device}, writing {learner.plan.slots} conversations at once for {size}")
    if learner.device == "CPU":
        say("A CPU writes in hours what a GPU does in a minute, so expect a weak drafter.")
    for kind, seeds in (("Source files to ask about", lesson.code), ("Users' questions to answer", lesson.asked)):
        if seeds:
            say(f"{kind}: {len(seeds):,}. The drafter may come to hold parts of them.")
    if earlier := destination.earlier:
        say(f"Going on from {earlier.folder}, which has had {_clock(earlier.training.seconds)} of learning")


def _learn(lesson: Lesson, learner: Learner, say: Say) -> bool:
    """Whether it ran to its end."""
    finished = True
    try:
        for report in learner.work():
            if lesson.served_from and torch.cuda.is_available():
                torch.cuda.synchronize()  # What is queued on the GPU would run on through a pause.
            if report:
                say(f"{_clock(report.seconds)} of {_clock(60 * lesson.minutes)}: {_progress(report)}")
    except KeyboardInterrupt:
        say("Interrupted; keeping the best drafter so far.")
        finished = False
    learner.finish()
    return finished


def _progress(report: Report) -> str:
    wrote = f"wrote {report.written_tokens:,} tokens ({report.written_tokens / report.writing_seconds:,.0f}/s)"
    trained = f"trained on {report.trained_tokens:,} ({report.trained_tokens / report.training_seconds:,.0f}/s)"
    return f"{wrote}, {trained}, {report.score.tokens_per_step:.2f} tokens a step"


def _outcome(learner: Learner, destination: Destination, found: bool) -> str:
    if learner.best is None:
        return "It stopped before the first score, so nothing was saved."
    lines = [_score(learner.best)]
    if not learner.saved:
        return "\n".join([*lines, "That is the earlier drafter's score. This run did not beat it, and saved nothing."])
    if learner.earlier_score:
        lines.append(f"The earlier drafter gave {learner.earlier_score.tokens_per_step:.2f} on the same answers.")
    use = "serve, generate and bench find it by themselves" if found else "give that folder as --drafter"
    return "\n".join([*lines, f"Saved in {destination.folder}; {use}."])


def _score(score: Score) -> str:
    if not score.answers:
        return f"No score: no greedy answer was held out, but for {score.looping} that looped."
    topics = ", ".join(f"{topic} {value:.2f}" for topic, value in score.by_topic.items())
    return (
        f"{score.tokens_per_step:.2f} tokens a step ({topics}), on {score.answers} greedy answers that it did not "
        f"train on; {score.looping} more looped, and were left out."
    )


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
