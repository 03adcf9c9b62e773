"""The arguments of `monokernel quantise`."""

from argparse import ArgumentParser

from .shared import DEFAULT_MODEL_HELP, add_revision

SUMMARY = "Calibrate 4- and 5-bit weights on the model's own text, once, so that --weights int4 loses less."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help=DEFAULT_MODEL_HELP)
    add_revision(parser)
