"""What `--replicas` costs a fast stream: a scripted engine alone, then as one replica on Ray Serve.

CPU time is that of the server and all its descendants, Ray's included, less what they use when idle. It holds on a busy
machine; the other figures need a quiet one. Ray runs in a network namespace that has nothing but loopback.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TypeVar

from http_speed import PLAIN, decode_runs
from isolation import isolate
from serving import TEXT, serving

T = TypeVar("T")

IDLE_SECONDS = 10
SHORT_REQUESTS = 500


def family(pid: int) -> list[int]:
    children = (child for each in Path(f"/proc/{pid}/task").glob("*/children") for child in each.read_text().split())
    return [pid, *(descendant for child in children for descendant in family(int(child)))]


def cpu_seconds(pids: list[int]) -> float:
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def measure(arguments: list[str], tokens: int, runs: int) -> dict[str, str]:
    with serving([sys.executable, str(Path(__file__).with_name("paced_server.py")), *arguments]) as client:
        decode_runs(client, tokens, 1)
        pids = family(client.server_pid)

        def timed(work: Callable[[], T], idle: float = 0) -> tuple[T, float]:
            cpu, start = cpu_seconds(pids), time.perf_counter()
            result = work()
            return result, cpu_seconds(pids) - cpu - idle * (time.perf_counter() - start)

        idle = timed(lambda: time.sleep(IDLE_SECONDS))[1] / IDLE_SECONDS
        short = {**PLAIN, "prompt": "Hi", "max_tokens": 1}
        _, short_cpu = timed(lambda: [list(client.stream(TEXT, short)) for _ in range(SHORT_REQUESTS)], idle)
        streams, stream_cpu = timed(lambda: decode_runs(client, tokens, runs), idle)
    return {
        "CPU when idle": f"{idle:.1%}",
        "CPU for a request of one token": f"{1e3 * short_cpu / SHORT_REQUESTS:.1f} ms",
        "CPU for a token of a stream": f"{1e6 * stream_cpu / (tokens * (runs + 1)):.0f} µs",
        "First token": f"{1e3 * median(each.first for each in streams):.1f} ms",
        "Tokens/s at the client": f"{median(each.tokens_per_second for each in streams):,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="3000", help="the engine's tokens/s (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--runs", type=int, default=50)
    args = parser.parse_args()
    isolate()
    alone, behind = (measure(["--rate", args.rate, *more], args.tokens, args.runs) for more in ([], ["--replicas=1"]))
    print(f"A scripted backend on the CPU, at {args.rate} tokens/s; {args.runs} streams of {args.tokens} tokens")
    print(f"{'':32}{'One engine':>12}{'One replica':>14}")
    for name in alone:
        print(f"{name:32}{alone[name]:>12}{behind[name]:>14}")


if __name__ == "__main__":
    main()
