"""The server, with the page, on a paced backend with a context of 131,072 tokens."""

import argparse

from paced import PacedBackend, paced_engine

from monokernel import Engine
from monokernel.server import ServerSettings, serve
from monokernel.server.playground import UiSettings
from monokernel.server.replicas import Placement, serve_replicas

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--no-ui", action="store_true")
    parser.add_argument("--rate", type=float, default=2000)
    parser.add_argument("--replicas", type=int)
    args = parser.parse_args()

    def load(progress: object) -> Engine:
        return paced_engine(PacedBackend(rate=args.rate, batch=4, context=131_072, max_batch=8))

    if args.replicas:
        serve_replicas(ServerSettings(port=args.port), load, Placement(args.replicas, None, lambda: 0))
    else:
        serve(ServerSettings(port=args.port, ui=None if args.no_ui else UiSettings()), load)
