"""`monokernel bench`."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from ...bench.compare import run_bench
from ...bench.measure import Workload
from ...bench.prompts import read_prompts
from ...bench.report import as_json, as_text, comparison_as_json, comparison_as_text, subject
from ...bench.speculation import compare_speculation
from ...bench.timeline import save
from ...errors import RequestError
from ...model.presets import SHAPES
from ...runtime.engine import Engine, engine_from_weights
from ...weights.random import RandomWeights
from .bench_options import checked_workload
from .terminal import StderrProgress, say

_CONTEXT_OF_ANY_MODEL = 2048  # A file's prompts are sized by a loose bound, which must not be what is refused.


def run(args: Namespace) -> int:
    workload = checked_workload(args)
    if args.profile:
        args.backend = "monokernel"
    (_speculative if args.workload else _plain)(args, workload)
    return 0


def _plain(args: Namespace, workload: Workload) -> None:
    with StderrProgress() as progress:

        def load(backend: str) -> Engine:
            return _load(args, workload, backend, progress)

        report = run_bench(load, args.backend, workload, progress, compare=args.compare, profile=bool(args.profile))
    print(as_json(report) if args.json else as_text(report))
    if report.profile:
        save(report.profile, args.profile, f"{subject(report.main)}, on {report.main.device}")
        say(f"The timeline is in {args.profile}")


def _speculative(args: Namespace, workload: Workload) -> None:
    prompts = read_prompts(args.prompts) if args.prompts else None
    if prompts:  # No token is shorter than a byte.
        longest = max(len(prompt.text.encode(errors="replace")) for prompt in prompts)
        workload = replace(workload, context=workload.context + longest)
    with StderrProgress() as progress, _load(args, workload, args.backend, progress) as engine:
        comparison = compare_speculation(engine, args.workload, workload, progress, prompts)
    print(comparison_as_json(comparison) if args.json else comparison_as_text(comparison))


def _load(args: Namespace, workload: Workload, backend: str, progress: StderrProgress) -> Engine:
    """With no more than the workload uses, so that memory and compile time are its own."""
    format = args.weights if backend == args.backend else None  # A baseline would only expand them again.
    context = workload.context + workload.tokens
    options: dict[str, Any] = {
        "backend": backend,
        "context": None if args.prompts and context > _CONTEXT_OF_ANY_MODEL else context,
        "speculate": args.workload is not None,
        "max_batch": workload.batch,
        "progress": progress,
    }
    if backend == args.backend:  # A baseline runs on one card, with a plain cache.
        options |= {"gpus": args.gpus, "ranks": args.ranks, "kv": args.kv}
    try:
        if args.shape is None:
            engine = Engine.load(args.model, weights=format, revision=args.revision, drafter=args.drafter, **options)
        else:
            engine = engine_from_weights(RandomWeights(SHAPES[args.shape]), name=args.shape, format=format, **options)
    except RequestError as error:
        if error.field != "context":
            raise
        prompt = "The prompts" if args.workload == "prompts" else "--context"
        raise RequestError(f"{prompt} and --tokens must fit in the model together: {error}", "context") from None
    progress.end_line()
    if engine.info.note:
        say(engine.info.note)
    return engine
