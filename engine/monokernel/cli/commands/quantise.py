"""`monokernel quantise`."""

from argparse import Namespace

from ...backends.select import default_model
from ...learn.int4 import calibrate_int4
from .terminal import StderrProgress


def run(args: Namespace) -> int:
    with StderrProgress() as progress:
        outcome = calibrate_int4(default_model() if args.model is None else args.model, args.revision, progress)
    print(outcome)
    return 0
