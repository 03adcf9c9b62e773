"""Runs `monokernel bench` from this checkout and from another, in turn on one card, and compares them.

    git worktree add ../release c8d141b
    python benchmarks/paired.py ../release dense --match 1.5b

Cards of one kind differ by more than a regression does, so only such a run can show one. It uses released options
alone, and loads the model anew for each run. Exits with 1 if a figure here is more than 2% worse, or a run here fails.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from figure_cases import GROUPS
from figures import arguments_of, chosen_loads

from monokernel.options import CPU_MODEL

BOUND = 0.02
KEYS = {"tokens_per_second": 1, "first_token_ms": -1}  # With the sign of an improvement.
# It stays alive between runs, since importing torch takes longer than most of them.
WORKER = """
import contextlib, gc, io, json, sys, torch
from monokernel.cli import main
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        with contextlib.suppress(SystemExit):
            main(json.loads(line))
    gc.collect()
    torch.cuda.empty_cache()
    print(out.getvalue().strip().replace("\\n", " ") or json.dumps({"error": errors.getvalue()[-300:]}), flush=True)
"""


class Checkout:
    def __init__(self, folder):
        environment, pipe = os.environ | {"PYTHONPATH": str(folder / "engine")}, subprocess.PIPE
        command = [sys.executable, "-P", "-c", WORKER]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def bench(self, arguments):
        print(json.dumps([*arguments, "--json"]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')


def compare(theirs, ours):
    """A line for the runs of one case, and whether ours pass."""
    for name, runs in (("here", ours), ("there", theirs)):
        if error := next((run["error"] for run in runs if "error" in run), None):
            return f"FAILED {name}: {' '.join(error.split())}", name == "there"
    cells, passed = [f"{ours[0]['backend']} on {ours[0]['device']}"], True
    for key, sign in KEYS.items():
        if key in ours[0]:
            before, now = (median(run[key] for run in runs) for runs in (theirs, ours))
            worse = sign * (now / before - 1) < -BOUND
            cells.append(f"{key} {before:,.2f} there, {now:,.2f} here ({now / before - 1:+.1%}){' WORSE' * worse}")
            passed &= not worse
    return "; ".join(cells), passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--match", type=re.compile, default="", metavar="REGEX", help="of a case's `bench` options")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=CPU_MODEL, help="SmolLM2's name or folder")
    parser.add_argument("--backend", default="monokernel", help="another, as a trial without a GPU")
    options = parser.parse_intermixed_args()
    if not (options.other / "engine" / "monokernel").is_dir():
        parser.error(f"{options.other} is no checkout of monokernel")
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}; use {', '.join(GROUPS)}")
    checkouts, passed = [Checkout(options.other.resolve()), Checkout(Path(__file__).resolve().parents[1])], True
    for trial in (trial for load in chosen_loads(options.groups, options.match) for trial in load):
        if trial.case.profile:
            continue
        words = [options.model if word == CPU_MODEL else word for word in arguments_of(trial)]
        rounds = [
            [each.bench([*words, "--backend", options.backend]) for each in checkouts] for _ in range(options.rounds)
        ]
        line, met = compare(*zip(*rounds, strict=True))
        print(f"{' '.join(words)}: {line}", flush=True)
        passed &= met
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
