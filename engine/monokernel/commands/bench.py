"""`monokernel bench`."""

from argparse import Namespace
from pathlib import Path

from ..bench.compare import run_bench
from ..bench.measure import Workload
from ..bench.report import as_json, as_text
from ..bench.timeline import save
from ..engine import Engine
from ..errors import RequestError
from ..request import Sampling
from ..shapes import SHAPES
from ..weights import RandomWeights
from .terminal import StderrProgress, say


def run(args: Namespace) -> int:
    if args.shape is not None and args.shape not in SHAPES:
        raise RequestError(f"There is no shape {args.shape!r}; use one of {', '.join(SHAPES)}", "shape")
    if args.profile:
        _check_profile(args.backend, args.profile)
        args.backend = "monokernel"
    implied = {"temperature": 1.0} if args.sampling.keys() & {"top_k", "top_p", "min_p"} else {}
    workload = Workload(args.context, args.tokens, args.runs, Sampling(**implied | args.sampling))
    with StderrProgress() as progress:

        def load(backend: str) -> Engine:
            engine = _load(args, backend, progress)
            progress.end_line()
            if engine.info.note:
                say(engine.info.note)
            return engine

        report = run_bench(load, args.backend, workload, progress, compare=args.compare, profile=bool(args.profile))
    print(as_json(report) if args.json else as_text(report))
    if report.profile:
        save(report.profile, args.profile, f"{report.main.model} ({report.main.weights}) on {report.main.device}")
        say(f"The timeline is in {args.profile}")
    return 0


def _check_profile(backend: str, path: Path) -> None:
    if backend not in ("auto", "monokernel"):
        raise RequestError(f"--profile traces the monokernel backend, and --backend is {backend}", "backend")
    if path.suffix not in (".html", ".json") or not path.parent.is_dir():
        raise RequestError(f"--profile is {path}; name an .html or .json file in a folder that exists", "profile")


def _load(args: Namespace, backend: str, progress: StderrProgress) -> Engine:
    context = args.context + args.tokens
    format = args.weights if backend == args.backend else None  # A baseline would only expand them again.
    try:
        if args.shape is None:
            return Engine.load(args.model, backend=backend, weights=format, context=context, progress=progress)
        weights = RandomWeights(SHAPES[args.shape])
        return Engine._from_weights(
            weights, name=args.shape, backend=backend, format=format, context=context, progress=progress
        )
    except RequestError as error:
        if error.field != "context":
            raise
        raise RequestError(f"--context and --tokens must fit in the model together: {error}", "context") from None
