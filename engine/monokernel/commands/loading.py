"""Loads the engine that a command's options describe."""

from argparse import Namespace

from ..backend import Progress
from ..engine import Engine
from .terminal import StderrProgress, say


def load_engine(args: Namespace, listener: Progress | None = None, *, max_queue: int = 1) -> Engine:
    with StderrProgress() as show:

        def progress(stage: str, done: int, total: int) -> None:
            show(stage, done, total)
            if listener:
                listener(stage, done, total)

        engine = Engine.load(
            args.model,
            backend=args.backend,
            weights=args.weights,
            context=args.context,
            max_queue=max_queue,
            progress=progress,
        )
    info = engine.info
    if info.note:
        say(info.note)
    say(f"{info.model}: {info.backend} on {info.device}, {info.weights}, {info.context:,} tokens of context")
    return engine
