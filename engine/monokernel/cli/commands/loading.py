"""Loads the engine that a command's options describe."""

from argparse import Namespace

from ...options import BASELINES, Progress
from ...runtime.engine import Engine
from ...runtime.info import kv_label
from ...runtime.internals import loaded_model
from .terminal import StderrProgress, say


def load_engine(
    args: Namespace, listener: Progress | None = None, *, max_batch: int | None = 1, max_queue: int = 1
) -> Engine:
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
            speculate=args.speculate,
            max_batch=max_batch,
            max_queue=max_queue,
            progress=progress,
            chat_template=getattr(args, "chat_template", None),
            revision=args.revision,
            drafter=args.drafter,
            gpus=args.gpus,
            ranks=args.ranks,
            kv=args.kv,
        )
    info = engine.info
    if info.note:
        say(info.note)
    batch = f"up to {info.max_batch} requests at once" if info.max_batch > 1 else "one request at a time"
    context = f"{info.context:,} tokens of context{_origin(args, engine)}"
    mode = f"{context}, speculation {'on' if info.speculation else 'off'}, {batch}"
    source = loaded_model(engine).source
    commit = f" at {source.commit[:7]}" if source and source.commit else ""
    say(f"{info.model}{commit}: {info.backend} on {info.device}, {info.weights}{kv_label(info.kv)}, {mode}")
    if info.drafter:
        say(f"Drafting with {info.drafter}")
    return engine


def _origin(args: Namespace, engine: Engine) -> str:
    """Of the context."""
    own = engine.info.model_context
    if args.context is not None or own is None:
        return ""
    if engine.info.context == own:
        return " (the model's own)"
    reason = "this backend's default" if engine.info.backend in BASELINES else "all that fits"
    return f" ({reason}, of the model's {own:,})"
