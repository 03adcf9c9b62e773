"""The arguments that several commands take."""

import reprlib
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from ...options import BACKENDS, CPU_MODEL, GPU_COUNTS, GPU_MODEL, KV_FORMATS, MOST_BATCH, WEIGHT_FORMATS

MODEL_HELP = "a Hugging Face name, a folder, a GGUF file or NAME:Q4_K_M"
DEFAULT_MODEL_HELP = f"{MODEL_HELP} (default: {GPU_MODEL} with a GPU, else {CPU_MODEL})"
BATCH_SIZES = range(1, MOST_BATCH + 1)
MOST_COUNT = 2**63 - 1


def add_engine(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help=DEFAULT_MODEL_HELP)
    add_revision(parser)
    add_backend(parser)
    add_drafter(parser.add_argument)
    parser.add_argument(
        "--context",
        type=at_least(2),
        metavar="N",
        help="the most tokens in a prompt and its answer (default: the model's own, or all that fits)",
    )


def add_revision(parser: ArgumentParser) -> None:
    text = "a branch, a tag or a commit of a Hugging Face model (default: main)"
    parser.add_argument("--revision", metavar="R", help=text)


def add_backend(parser: ArgumentParser) -> None:
    text = f"{', '.join(BACKENDS)}; only auto falls back to PyTorch (default: auto)"
    parser.add_argument("--backend", choices=BACKENDS, default="auto", metavar="B", help=text)
    text = f"{' or '.join(WEIGHT_FORMATS)}: quantise the weights as they load (default: as they are stored)"
    parser.add_argument("--weights", choices=WEIGHT_FORMATS, metavar="F", help=text)
    add_kv(parser)
    text = "split the model over 2, 4 or 8 GPUs, inside the kernel (default: 1)"
    parser.add_argument("--gpus", type=int, choices=GPU_COUNTS, default=1, metavar="N", help=text)
    text = "for testing: split it N ways as --gpus does, with ranks that share a card (default: one a GPU)"
    parser.add_argument("--ranks", type=int, choices=GPU_COUNTS, metavar="N", help=text)


def add_kv(parser: ArgumentParser) -> None:
    text = (
        f"{' or '.join(KV_FORMATS)}: keep the KV cache in half the memory, at some cost in accuracy (default: 16 bits)"
    )
    parser.add_argument("--kv", choices=KV_FORMATS, metavar="F", help=text)


def add_drafter(add: Callable[..., object]) -> None:
    text = "a folder, a Hugging Face name or none (default: the one that `monokernel learn` stored for the model)"
    add("--drafter", metavar="D", help=text)


def add_no_speculation(add: Callable[..., object]) -> None:
    add("--no-speculation", dest="speculate", action="store_false", help="make one token a step; the text is the same")


def add_race_lane(add: Callable[..., object]) -> None:
    text = "race an OpenAI-compatible server too: NAME=URL[,model=ID][,key_env=VAR]; repeatable"
    add("--race-lane", action="append", default=[], metavar="SPEC", help=text)


def add_sampling(parser: ArgumentParser, description: str) -> None:
    add = parser.add_argument_group("sampling", description).add_argument
    for flag, kind, metavar, text in (
        ("--temperature", float, "T", "0 is greedy"),
        ("--top-k", int, "K", "keep the K likeliest tokens; 0 keeps all"),
        ("--top-p", float, "P", "keep the likeliest tokens, up to this total probability"),
        ("--min-p", float, "P", "keep tokens at least P times as likely as the best"),
        ("--repetition-penalty", float, "X", "scales down tokens of the prompt and the answer; 1 is off"),
        ("--presence-penalty", float, "X", "subtracted once from tokens already in the answer"),
        ("--frequency-penalty", float, "X", "subtracted for each time a token is in the answer"),
        ("--seed", int, "N", "fixes the sampled text"),
    ):
        add(flag, type=kind, action=_Option, metavar=metavar, help=text)
    parser.set_defaults(sampling={})


class _Option(Action):
    """Gathers the options that were given into `args.sampling`, under the names of Request's fields."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: object, flag: str | None = None) -> None:
        args.sampling = {**args.sampling, self.dest: value}


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"is {text}; use {least} or more")
        if int(text) > MOST_COUNT:
            raise ArgumentTypeError(f"is {reprlib.repr(int(text))}; use at most {MOST_COUNT:,}")
        return int(text)

    return integer
