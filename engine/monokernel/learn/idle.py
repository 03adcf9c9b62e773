"""Learning in an engine's idle time.

It runs in a process of its own. A signal stops that at once, wherever it is; it never holds the server's GIL; and
neither its faults nor its memory outlast it.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock, Thread

from ..backends.base import DraftingBackend
from ..backends.pytorch.openmp import release_workers
from ..errors import MonokernelError
from ..request import Request
from ..runtime.engine import Engine
from ..runtime.internals import is_idle, loaded_model, swap_drafter, watch
from ..text.messages import normalise
from ..weights.drafter_store import DrafterChoice
from ..weights.mtp import MTP
from ..weights.quantised_checkpoint import open_checkpoint
from . import background
from .code import holds_a_secret
from .lesson import Lesson, Say

QUIET_SECONDS = 2.0  # An agent's next request usually comes sooner.
NEW_QUESTIONS = 100  # They call for another lesson.
_MOST_QUESTIONS, _MOST_CHARACTERS = 5000, 2000
_POLL_SECONDS, _SAVING_SECONDS = 0.1, 15.0


class IdleLearner:
    def __init__(self, engine: Engine, lesson: Lesson, say: Say, from_requests: bool = False) -> None:
        """It starts at once. Nothing that goes wrong in it stops the engine."""
        self._engine, self._lesson, self._say, self._from_requests = engine, lesson, say, from_requests
        self._questions: dict[str, None] = {}  # Oldest first. They are never written to disk.
        self._new_questions = 0
        self._lock, self._closed = Lock(), Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._paused, self._busy_at = False, time.monotonic()
        self._teacher = Thread(target=self._teach, name="monokernel-learn", daemon=True)
        watch(engine, self._notice)
        self._teacher.start()

    def close(self) -> None:
        """The lesson in progress saves its best drafter, for the next start."""
        with self._lock:
            self._closed.set()
            self._pause(False)
        self._teacher.join()

    def _teach(self) -> None:
        model, info = loaded_model(self._engine), self._engine.info
        drafts = info.speculation and (info.backend != "pytorch" or info.one_pass)
        if not (drafts and isinstance(model.backend, DraftingBackend) and model.source and model.spec):
            self._say(f"Not learning: here the {info.backend} backend can't use a drafter.")
            self._from_requests = False
            return
        if info.drafter == MTP:  # Minutes of learning would put a weaker one in its place.
            self._say(f"Not learning: {MTP} is its drafter.")
            self._from_requests = False
            return
        try:
            while self._until_quiet():
                with self._lock:
                    lesson = replace(self._lesson, asked=list(self._questions), served_from=model.source.path)
                    self._new_questions = 0
                if self._give(lesson) and self._until_quiet():
                    drafter = DrafterChoice(None, model.spec).load(model.source, open_checkpoint(model.source))
                    release_workers()
                    if drafter:
                        swap_drafter(self._engine, drafter)
                        self._say(f"Drafting with {drafter.name}")
                while self._new_questions < NEW_QUESTIONS and not self._closed.wait(_POLL_SECONDS):
                    pass
        except (MonokernelError, OSError) as error:
            if not self._closed.is_set():
                self._say(f"Learning has stopped, and serving goes on: {error}")
            self._from_requests = False

    def _give(self, lesson: Lesson) -> bool:
        """Whether it saved a better drafter."""
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        with self._lock:
            # In a group of its own, Ctrl-C misses it, and the system ends it if we die while it is paused.
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", background.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": path},
                process_group=0,
            )
            self._paused = False
        talker = Thread(target=self._talk, args=(process, lesson), daemon=True)
        talker.start()
        while talker.is_alive() and not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                self._pause(not self._quiet())
        with self._lock:
            self._pause(False)
            self._process = None
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()
        talker.join(_SAVING_SECONDS)
        if talker.is_alive():
            process.kill()
        if (status := process.wait()) not in (background.SAVED, background.NO_BETTER):
            raise MonokernelError(f"its process ended with status {status}")
        return status == background.SAVED

    def _talk(self, process: "subprocess.Popen[bytes]", lesson: Lesson) -> None:
        assert process.stdin
        assert process.stdout
        with suppress(OSError, ValueError):  # It has ended, or been told to.
            process.stdin.write(pickle.dumps(lesson))
            process.stdin.flush()
        with process.stdout as lines:
            for line in lines:
                self._say(f"Learning: {line.decode().rstrip()}")

    def _notice(self, request: Request | None) -> None:
        with self._lock:
            self._busy_at = time.monotonic()
            self._pause(not self._closed.is_set())
        if request and self._from_requests and (question := _question(request)):
            with self._lock:
                self._new_questions += question not in self._questions
                self._questions[question] = None
                if len(self._questions) > _MOST_QUESTIONS:
                    del self._questions[next(iter(self._questions))]

    def _quiet(self) -> bool:
        if not is_idle(self._engine):
            self._busy_at = time.monotonic()
        return time.monotonic() - self._busy_at >= QUIET_SECONDS

    def _until_quiet(self) -> bool:
        """False once closed."""
        while not self._closed.wait(_POLL_SECONDS):
            if self._quiet():
                return True
        return False

    def _pause(self, paused: bool) -> None:
        if self._process and paused != self._paused:
            self._process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)
            self._paused = paused


def _question(request: Request) -> str | None:
    """The end of a chat's last message, if that is the user's."""
    if not request.is_chat:
        return None
    prompt = request.prompt
    last = {"role": "user", "content": prompt} if isinstance(prompt, str) else normalise(prompt[-1:])[0]  # type: ignore[arg-type]
    if last["role"] != "user" or holds_a_secret(last["content"][-8 * _MOST_CHARACTERS :]):
        return None
    return last["content"][-_MOST_CHARACTERS:].strip() or None
