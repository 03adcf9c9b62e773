"""The arguments of `monokernel doctor`."""

from argparse import ArgumentParser

from ...options import GPU_COUNTS

SUMMARY = "Check the GPU, driver, torch and CuPy, compile the kernel, and name the fix for what is missing."


def add_arguments(parser: ArgumentParser) -> None:
    text = "also check the kernel against PyTorch and time it, and print what a bug report needs"
    parser.add_argument("--report", action="store_true", help=text)
    text = "also check and time a model that is split over N GPUs"
    parser.add_argument("--gpus", type=int, choices=GPU_COUNTS, default=1, metavar="N", help=text)
    text = "the same with N ranks that share a card"
    parser.add_argument("--ranks", type=int, choices=GPU_COUNTS, metavar="N", help=text)
