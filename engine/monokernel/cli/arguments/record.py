"""The arguments of `monokernel record`."""

from argparse import ArgumentParser
from pathlib import Path

from .shared import DEFAULT_MODEL_HELP, add_drafter, add_race_lane, add_revision, at_least

SUMMARY = "Race the backends on one prompt, and save the race for the playground to replay."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, metavar="OUTPUT", help="the JSON file to write")
    add("--model", metavar="M", help=DEFAULT_MODEL_HELP)
    add_revision(parser)
    add("--name", help="what the recording calls the model (default: its name or folder)")
    add("--prompt", metavar="TEXT", help="default: a short coding task")
    add("--max-tokens", type=at_least(2), default=256, metavar="N", help="default: %(default)s")
    add_drafter(add)
    add_race_lane(add)
    baselines = ("compiled", "transformers")
    add("--without", action="append", choices=baselines, default=[], help="leave out a baseline's lane; repeatable")
