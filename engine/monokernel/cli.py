"""The command line's arguments. What each command does is in commands/, imported only when it runs."""

import io
import os
import signal
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from .choices import BACKENDS, CPU_MODEL, DEFAULT_BATCH, ESTIMATE_CONTEXT, GPU_MODEL, MOST_BATCH, WEIGHT_FORMATS
from .errors import MonokernelError

MODEL_HELP = "a Hugging Face name or a folder"
DEFAULT_MODEL_HELP = f"{MODEL_HELP} (default: {GPU_MODEL} with a GPU, else {CPU_MODEL})"
BATCH_SIZES = range(1, MOST_BATCH + 1)


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a locale that lacks a character.
    try:
        status: int = import_module(f".commands.{args.command}", __package__).run(args)
        sys.stdout.flush()
    except MonokernelError as error:
        return _fail(str(error))
    except ModuleNotFoundError as error:
        return _fail(f"{error}. Install the requirements: pip install -r requirements.txt")
    except KeyboardInterrupt:
        return _fail("Interrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes stdout once more as it exits, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def parser() -> ArgumentParser:
    root = ArgumentParser(prog="monokernel", description="LLM decoding in one persistent CUDA kernel.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        # No abbreviations: a later option must not break a script that shortened an earlier one.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _serve(command("serve", "Start the playground and the OpenAI-compatible API."))
    _generate(command("generate", "Answer one prompt: the answer on stdout, timings on stderr."))
    _bench(command("bench", "Measure decode speed."))
    _estimate(command("estimate", "Estimate how fast a model would run on a card, from its config.json alone."))
    _record(command("record", "Race the backends on one prompt, and save the race for the playground to replay."))
    command("doctor", "Check the GPU, driver, torch and CuPy, and name the fix for what is missing.")
    return root


def _serve(parser: ArgumentParser) -> None:
    _engine(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="P", help="0 takes any free port (default: %(default)s)")
    _no_speculation(add)
    text = f"requests that decode at once, 1 to {MOST_BATCH} (default: up to {DEFAULT_BATCH}, as memory allows)"
    add("--max-batch", type=int, choices=BATCH_SIZES, metavar="N", help=text)
    add("--max-queue", type=_at_least(0), default=64, metavar="N", help="requests that may wait (default: %(default)s)")
    add("--drain-seconds", type=float, default=30.0, metavar="S", help="time to finish after SIGTERM (default: 30)")
    add = parser.add_argument_group("access").add_argument
    add("--api-key", metavar="KEY", help="guards every route but /health (default: $MONOKERNEL_API_KEY)")
    add("--allow-no-key", action="store_true", help="listen beyond loopback without a key")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name of this server; repeatable")
    add = parser.add_argument_group("playground").add_argument
    add("--no-ui", action="store_true", help="serve the API alone")
    add("--prompts", type=Path, action="append", default=[], metavar="FILE", help="more suggestions (TOML); repeatable")
    _race_lane(add)


def _generate(parser: ArgumentParser) -> None:
    _engine(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="the user's message; - reads it from stdin")
    template = parser.add_mutually_exclusive_group().add_argument
    template("--raw", action="store_true", help="continue the prompt as it stands, without the chat template")
    template("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", type=_at_least(1), metavar="N", help="default: until the end token or a full context")
    add("--stop", action="append", default=[], metavar="TEXT", help="end the answer before this text; repeatable")
    add("--ignore-eos", action="store_true", help="go on past the end token")
    drafts = parser.add_mutually_exclusive_group().add_argument
    _no_speculation(drafts)
    drafts("--prediction", type=Path, metavar="FILE", help="text that the answer should resemble, to draft from")
    add("--json", action="store_true", help="print one JSON object when the answer is complete")
    _sampling(parser, "An option left out takes the model's own default.")


def _bench(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--model", metavar="M", help=MODEL_HELP)
    source("--shape", metavar="NAME", help="random weights in a published shape, such as qwen2.5-coder-1.5b")
    _backend(parser)
    add = parser.add_argument
    add("--context", type=_at_least(1), metavar="N", help="prompt tokens (default: 128)")
    add("--tokens", type=_at_least(2), metavar="N", help="new tokens (default: 512; 1,000 in an edit)")
    add("--runs", type=_at_least(1), metavar="N", help="timed runs after a warm-up (default: 5)")
    add("--batch", type=int, choices=BATCH_SIZES, default=1, metavar="N", help=f"requests at once, 1 to {MOST_BATCH}")
    text = "time speculation beside plain decoding, on real prompts, a synthetic edit, or drafts that miss"
    add("--workload", choices=("prompts", "edit", "miss"), help=text)
    add("--compare", action="store_true", help="also run torch.compile and transformers, and print the ratios")
    text = "print the kernel's time by stage, and save its timeline as .html or .json (default: %(const)s)"
    add("--profile", type=Path, nargs="?", const=Path("timeline.html"), metavar="FILE", help=text)
    add("--json", action="store_true", help="print one JSON object")
    text = "Greedy, whatever the model's defaults. --top-k, --top-p and --min-p imply --temperature 1."
    _sampling(parser, f"{text} The edit workload samples at 1, and miss at 5.")


def _estimate(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--model", metavar="M", help=f"{MODEL_HELP}, or a config.json; no other file is downloaded")
    source("--shape", metavar="NAME", help="a published shape, such as gpt-oss-120b or deepseek-v4-flash")
    add = parser.add_argument
    add("--gpu", required=True, metavar="NAME", help="a card, such as h100, b200, mi300x or 4090")
    add("--gpus", type=_at_least(1), default=1, metavar="N", help="how many of them; monokernel runs on one")
    text = f"{' or '.join(WEIGHT_FORMATS)}: as if quantised at load (default: as they are stored)"
    add("--weights", choices=WEIGHT_FORMATS, metavar="W", help=text)
    add("--context", type=_at_least(1), metavar="N", help=f"tokens in the KV cache (default: {ESTIMATE_CONTEXT})")
    add("--json", action="store_true", help="print one JSON object")


def _record(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, metavar="OUTPUT", help="the JSON file to write")
    add("--model", metavar="M", help=DEFAULT_MODEL_HELP)
    add("--name", help="what the recording calls the model (default: its name or folder)")
    add("--prompt", metavar="TEXT", help="default: a short coding task")
    add("--max-tokens", type=_at_least(2), default=256, metavar="N", help="default: %(default)s")
    _race_lane(add)


def _engine(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help=DEFAULT_MODEL_HELP)
    _backend(parser)
    parser.add_argument("--context", type=_at_least(2), metavar="N", help="the most tokens in a prompt and its answer")


def _backend(parser: ArgumentParser) -> None:
    text = f"{', '.join(BACKENDS)}; only auto falls back to PyTorch (default: auto)"
    parser.add_argument("--backend", choices=BACKENDS, default="auto", metavar="B", help=text)
    text = f"{' or '.join(WEIGHT_FORMATS)}: quantise the weights as they load (default: as they are stored)"
    parser.add_argument("--weights", choices=WEIGHT_FORMATS, metavar="F", help=text)


def _no_speculation(add: Callable[..., object]) -> None:
    add("--no-speculation", dest="speculate", action="store_false", help="make one token a step; the text is the same")


def _race_lane(add: Callable[..., object]) -> None:
    text = "race an OpenAI-compatible server too: NAME=URL[,model=ID][,key_env=VAR]; repeatable"
    add("--race-lane", action="append", default=[], metavar="SPEC", help=text)


def _sampling(parser: ArgumentParser, description: str) -> None:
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


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"is {text}; use {least} or more")
        return int(text)

    return integer


def _fail(message: str, status: int = 1) -> int:
    print(f"monokernel: {message}", file=sys.stderr)
    return status
