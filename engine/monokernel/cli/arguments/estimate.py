"""The arguments of `monokernel estimate`."""

from argparse import ArgumentParser

from ...options import ESTIMATE_CONTEXT, WEIGHT_FORMATS
from .shared import MODEL_HELP, add_kv, add_revision, at_least

SUMMARY = "Estimate how fast a model would run on a card, from its config.json alone."


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--model", metavar="M", help=f"{MODEL_HELP}, or a config.json; no other file is downloaded")
    source("--shape", metavar="NAME", help="a published shape, such as gpt-oss-120b or deepseek-v4-flash")
    add_revision(parser)
    add = parser.add_argument
    add("--gpu", required=True, metavar="NAME", help="a card, such as h100, b200, mi300x or 4090")
    add("--gpus", type=at_least(1), default=1, metavar="N", help="how many of them; monokernel runs on 1, 2, 4 or 8")
    text = f"{' or '.join(WEIGHT_FORMATS)}: as if quantised at load (default: as they are stored)"
    add("--weights", choices=WEIGHT_FORMATS, metavar="W", help=text)
    add_kv(parser)
    add("--context", type=at_least(1), metavar="N", help=f"tokens in the KV cache (default: {ESTIMATE_CONTEXT})")
    text = "with speculation, as `bench --workload` or `learn` reports it (default: 1, which is without)"
    add("--tokens-per-step", type=float, default=1, metavar="X", help=text)
    add("--json", action="store_true", help="print one JSON object")
