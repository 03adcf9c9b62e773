"""`monokernel estimate`."""

import os
from argparse import Namespace
from pathlib import Path

from ...errors import RequestError
from ...gpus import find_card
from ...model.config import Config
from ...weights.hub import locate


def run(args: Namespace) -> int:
    card = find_card(args.gpu)
    is_file = args.model is not None and args.model.lower().endswith(".json") and os.path.isfile(args.model)
    if args.revision is not None and (args.model is None or is_file):
        raise RequestError("--revision needs a Hugging Face name as --model; leave it out", "revision")
    config = None
    if args.model is not None:
        source = None if is_file else locate(args.model, revision=args.revision)
        config = Config.read(source.folder / "config.json" if source else Path(args.model))

    # Late, so that a mistyped card or model is reported without waiting for these.
    from ...estimate import report, subjects
    from ...estimate.calculator import Calculator
    from ...estimate.measurements import read_rows

    subject = subjects.of_shape(args.shape) if config is None else subjects.of_config(args.model, config)
    estimate = Calculator(read_rows()).estimate(
        subject, card, args.gpus, args.weights, args.context, args.tokens_per_step, args.kv
    )
    print(report.as_json(estimate) if args.json else report.as_text(estimate))
    return 0
