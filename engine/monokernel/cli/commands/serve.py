"""`monokernel serve`."""

import os
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from ...errors import MonokernelError
from ...learn.code import SourceFile, read_code
from ...options import Progress
from ...server import ServerSettings, serve
from .terminal import say

if TYPE_CHECKING:
    from ...runtime.engine import Engine
    from ...server.playground.settings import UiSettings


def run(args: Namespace) -> int:
    _check_replicas(args)
    settings = ServerSettings(
        host=args.host,
        port=args.port,
        api_key=os.environ.get("MONOKERNEL_API_KEY") if args.api_key is None else args.api_key,
        allow_no_key=args.allow_no_key,
        allowed_hosts=tuple(args.allow_host),
        allowed_origins=tuple(args.allow_origin),
        aliases=tuple(args.alias),
        drain_seconds=args.drain_seconds,
        ui=_ui_settings(args),
    )

    code, learning = _code_to_learn(args), ExitStack()
    if args.replicas:
        from ...server.replicas import Placement, serve_replicas

        keyless = Namespace(**{**vars(args), "api_key": None})  # These travel through the cluster.
        serve_replicas(
            settings, partial(_load, keyless), Placement(args.replicas, args.ray_address, _count_gpus, args.gpus)
        )
        return 0

    def load(progress: Progress) -> "Engine":
        engine = _load(args, progress)
        if args.learn:
            from ...learn.idle import IdleLearner
            from ...learn.lesson import Lesson

            lesson = Lesson(engine.info.model, args.learn, args.weights, code)
            learning.callback(IdleLearner(engine, lesson, say, args.learn_requests).close)
        return engine

    with learning:
        serve(settings, load)
    return 0


def _load(args: Namespace, progress: Progress) -> "Engine":
    from .loading import load_engine  # The port answers while torch is still being imported.

    return load_engine(args, progress, max_batch=args.max_batch, max_queue=args.max_queue)


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _check_replicas(args: Namespace) -> None:
    if args.ray_address is not None and not args.replicas:
        raise MonokernelError("--ray-address needs --replicas.")
    if args.replicas and args.learn:
        raise MonokernelError("--learn teaches one engine; run `monokernel learn` before serving with --replicas.")


def _code_to_learn(args: Namespace) -> list[SourceFile]:
    """Once the options for learning are seen to go together."""
    if not args.learn and (args.learn_code or args.learn_requests):
        raise MonokernelError("--learn-code and --learn-requests need --learn.")
    if args.learn and (args.drafter is not None or not args.speculate):
        raise MonokernelError("--learn improves the stored drafter; leave out --drafter and --no-speculation.")
    return [file for folder in args.learn_code for file in read_code(folder)]


def _ui_settings(args: Namespace) -> "UiSettings | None":
    if args.no_ui or args.replicas:
        if args.prompts or args.race_lane:
            flag = "--no-ui" if args.no_ui else "--replicas"
            raise MonokernelError(f"--prompts and --race-lane are for the playground, which {flag} leaves out.")
        return None
    from ...server.playground.settings import UiSettings

    return UiSettings(model=args.model, prompts=tuple(args.prompts), servers=tuple(args.race_lane))
