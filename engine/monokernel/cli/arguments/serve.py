"""The arguments of `monokernel serve`."""

from argparse import ArgumentParser
from pathlib import Path

from ...options import DEFAULT_BATCH, MOST_BATCH
from .learn import MINUTES, minutes
from .shared import BATCH_SIZES, add_engine, add_no_speculation, add_race_lane, at_least

SUMMARY = "Start the playground and the API for OpenAI's and Anthropic's clients."


def add_arguments(parser: ArgumentParser) -> None:
    add_engine(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="P", help="0 takes any free port (default: %(default)s)")
    add_no_speculation(add)
    text = f"requests that decode at once, 1 to {MOST_BATCH} (default: up to {DEFAULT_BATCH}, as memory allows)"
    add("--max-batch", type=int, choices=BATCH_SIZES, metavar="N", help=text)
    add("--max-queue", type=at_least(0), default=64, metavar="N", help="requests that may wait (default: %(default)s)")
    add("--drain-seconds", type=float, default=30.0, metavar="S", help="time to finish after SIGTERM (default: 30)")
    add("--alias", action="append", default=[], metavar="NAME", help="another name of the model; repeatable; * is any")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template to use in place of the model's own")
    add = parser.add_argument_group("access").add_argument
    add("--api-key", metavar="KEY", help="guards every route but /health (default: $MONOKERNEL_API_KEY)")
    add("--allow-no-key", action="store_true", help="listen beyond loopback without a key")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name of this server; repeatable")
    text = "a site whose pages may call the server, such as http://localhost:3000; repeatable"
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help=text)
    add = parser.add_argument_group("replicas").add_argument
    text = "run N engines on Ray Serve, each with its own --gpus, behind this address; there is then no playground"
    add("--replicas", type=at_least(1), metavar="N", help=text)
    text = "the Ray cluster to run them on, of which this machine is a node (default: a private one on this machine)"
    add("--ray-address", metavar="HOST:PORT", help=text)
    add = parser.add_argument_group("learning").add_argument
    text = "teach a drafter for this many idle minutes, then use it; a request pauses it (default: %(const)s)"
    add("--learn", type=minutes, nargs="?", const=MINUTES, metavar="N", help=text)
    add("--learn-code", type=Path, action="append", default=[], metavar="FOLDER", help="as `learn --code`")
    add("--learn-requests", action="store_true", help="also from users' questions, which the drafter may then reveal")
    add = parser.add_argument_group("playground").add_argument
    add("--no-ui", action="store_true", help="serve the API alone")
    add("--prompts", type=Path, action="append", default=[], metavar="FILE", help="more suggestions (TOML); repeatable")
    add_race_lane(add)
