"""`monokernel bench`."""

from argparse import Namespace

from ..bench.compare import run_bench
from ..bench.measure import Workload
from ..bench.report import as_json, as_text
from ..engine import Engine
from ..errors import RequestError
from ..request import Sampling
from ..shapes import SHAPES
from ..weights import RandomWeights
from .terminal import StderrProgress, say


def run(args: Namespace) -> int:
    if args.shape is not None and args.shape not in SHAPES:
        raise RequestError(f"There is no shape {args.shape!r}; use one of {', '.join(SHAPES)}", "shape")
    implied = {"temperature": 1.0} if args.sampling.keys() & {"top_k", "top_p", "min_p"} else {}
    workload = Workload(args.context, args.tokens, args.runs, Sampling(**implied | args.sampling))
    with StderrProgress() as progress:

        def load(backend: str) -> Engine:
            engine = _load(args, backend, progress)
            progress.end_line()
            if engine.info.note:
                say(engine.info.note)
            return engine

        report = run_bench(load, args.backend, workload, progress, compare=args.compare)
    print(as_json(report) if args.json else as_text(report))
    return 0


def _load(args: Namespace, backend: str, progress: StderrProgress) -> Engine:
    context = args.context + args.tokens
    try:
        if args.shape is None:
            return Engine.load(args.model, backend=backend, context=context, progress=progress)
        weights = RandomWeights(SHAPES[args.shape])
        return Engine._from_weights(weights, name=args.shape, backend=backend, context=context, progress=progress)
    except RequestError as error:
        if error.field != "context":
            raise
        raise RequestError(f"--context and --tokens must fit in the model together: {error}", "context") from None
