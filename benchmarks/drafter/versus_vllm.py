"""Times vLLM on a file of prompts, one greedy request at a time: plainly, or with a drafter that `learn` made.

    python benchmarks/drafter/versus_vllm.py serve --model M --port 8001 --drafter none &
    python benchmarks/drafter/versus_vllm.py serve --model M --port 8002 &
    python benchmarks/drafter/versus_vllm.py time mbpp.jsonl --model M --ports 8001 8002

`serve` becomes the `vllm serve` on your PATH, which may be in another environment, set up for one request at a time. It
passes on any other flags, such as `--quantization fp8`. That server can also be a lane of `monokernel record`.
It reads a copy of the drafter, which stays in the temporary folder.

`time` counts as `bench --workload prompts` does: all the tokens after each answer's first, over all the time after it,
without the answers that loop. The times are those of vLLM's own engine, which leave out its delivery to the caller, so
nobody else may use the server meanwhile. It prints a JSON object for each server and kind of prompt.
"""

import argparse
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families

from monokernel import MonokernelError, Request
from monokernel.bench.prompts import Prompt, read_prompts
from monokernel.learn.student import DEPTH
from monokernel.learn.subject import Subject, open_subject
from monokernel.runtime.loops import has_loop
from monokernel.weights.drafter_files import Training, write_drafter
from monokernel.weights.drafter_store import NONE, DrafterChoice
from monokernel.weights.hub import locate

_HOST, _CONTEXT = "127.0.0.1", 2048
# It reports no usage, listens on loopback alone, and compiles no sampler.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": _HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_FLAGS = (
    f"--host={_HOST}",
    f"--max-model-len={_CONTEXT}",
    "--max-num-seqs=1",
    "--performance-mode=interactivity",
    "--max-cudagraph-capture-size=128",  # Short prompts run in CUDA graphs too.
    "--no-enable-prefix-caching",  # No lane of a race may reuse the prompt from its warm-up.
    "--generation-config=vllm",  # No penalty from the model's own defaults.
    "--kv-cache-memory-bytes=1G",  # It leaves the rest of the card to the engines beside it.
    "--gpu-memory-utilization=0.1",  # With the flag above, only the share that must be free at the start.
)
_SECONDS, _DRAFTING_STEPS = "vllm:request_decode_time_seconds_sum", "vllm:spec_decode_num_drafts_total"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("serve", allow_abbrev=False).add_argument
    add("--model", required=True)
    add("--port", type=int, required=True)
    add("--drafter", help=f"a folder, or {NONE} (default: the stored one)")
    add("--drafts", type=int, default=DEPTH, help="in each step (default: %(default)s)")
    add = commands.add_parser("time").add_argument
    add("prompts", type=Path, nargs="+", help="each file, and each group in one, gets figures of its own")
    add("--model", required=True)
    add("--ports", type=int, nargs="+", required=True)
    add("--first", type=int, metavar="N", help="only so many prompts of each kind")
    add("--tokens", type=int, default=512, help="the most in an answer (default: %(default)s)")
    args, flags = parser.parse_known_args()
    if args.command == "serve":
        serve(args, flags)
    else:
        time_servers(parser.parse_args())


def serve(args: argparse.Namespace, flags: list[str]) -> None:
    if not shutil.which("vllm"):
        raise MonokernelError("There is no `vllm` command on the PATH")
    source = locate(args.model)
    command = ["vllm", "serve", str(source.folder), f"--served-model-name={args.model}", f"--port={args.port}", *_FLAGS]
    if args.drafter != NONE:
        subject = open_subject(args.model)
        drafter = DrafterChoice(args.drafter, subject.stored.spec).load(source, subject.stored)
        if drafter is None:
            raise MonokernelError(f"{args.model} has no drafter; run `monokernel learn`, or give --drafter {NONE}")
        folder = mkdtemp(prefix="drafter-")  # Written anew, since vLLM can't read a compact one.
        write_drafter(Path(folder), drafter, subject.stored, subject.origin, Training())
        drafting = {"method": "eagle3", "model": folder, "num_speculative_tokens": args.drafts}
        command.append(f"--speculative-config={json.dumps(drafting)}")
        command.append("--disable-hybrid-kv-cache-manager")  # The drafter has other heads, and a window.
    os.execvpe("vllm", command + flags, _ENVIRONMENT | os.environ)


def time_servers(args: argparse.Namespace) -> None:
    kinds: dict[str, list[Prompt]] = {}
    for path in args.prompts:
        for prompt in read_prompts(path):
            kinds.setdefault(prompt.group or path.name, []).append(prompt)
    subject = open_subject(args.model)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    for port in args.ports:
        with httpx.Client(base_url=f"http://{_HOST}:{port}", timeout=120, trust_env=False) as server:
            try:
                engine = f"vLLM {server.get('version').raise_for_status().json()['version']}"
                _time(server, subject, [Prompt("warm-up", "Count from 1 to 20.")], args)
                setup = {"engine": engine, "device": device, "model": args.model, "port": port}
                for kind, prompts in kinds.items():
                    figures = _time(server, subject, prompts[: args.first], args)
                    print(json.dumps({**setup, "prompts": kind, **figures}), flush=True)
            except httpx.HTTPError as error:
                raise MonokernelError(f"vLLM on port {port} does not answer for {args.model}: {error}") from None


def _time(
    server: httpx.Client, subject: Subject, prompts: Sequence[Prompt], args: argparse.Namespace
) -> dict[str, Any]:
    body = {"model": args.model, "max_tokens": args.tokens, "temperature": 0, "stop_token_ids": list(subject.eos)}
    timed, tokens, steps, seconds = 0, 0, 0.0, 0.0
    after = _counters(server)
    speculates = _DRAFTING_STEPS in after
    for prompt in prompts:
        ids = subject.codec.encode(Request(prompt.text), _CONTEXT)
        answer = server.post("v1/completions", json=body | {"prompt": ids, "return_token_ids": True})
        made = answer.raise_for_status().json()["choices"][0]["token_ids"]
        before, after = after, _counters(server)
        spent = after[_SECONDS] - before[_SECONDS]
        if spent > 0 and not has_loop(made, subject.codec.tokenizer.token_bytes):
            timed, tokens, seconds = timed + 1, tokens + len(made), seconds + spent
            steps += after[_DRAFTING_STEPS] - before[_DRAFTING_STEPS] + 1 if speculates else len(made)
    rates = {"tokens_per_second": (tokens - timed) / seconds, "tokens_per_step": tokens / steps} if timed else {}
    return {"speculation": speculates, "answers": timed, "left_out": len(prompts) - timed, **rates}


def _counters(server: httpx.Client) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(server.get("metrics").raise_for_status().text):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals


if __name__ == "__main__":
    try:
        main()
    except MonokernelError as error:
        raise SystemExit(str(error)) from None
