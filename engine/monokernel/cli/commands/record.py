"""`monokernel record`."""

from argparse import Namespace

from ...bench.race import record
from .terminal import StderrProgress, say


def run(args: Namespace) -> int:
    with StderrProgress() as progress:
        race = record(
            args.output,
            model=args.model,
            revision=args.revision,
            name=args.name,
            prompt=args.prompt,
            max_tokens=args.max_tokens,
            servers=tuple(args.race_lane),
            progress=progress,
            drafter=args.drafter,
            without=tuple(args.without),
        )
    print(race.table())
    say(f"Saved to {args.output}")
    return 0
