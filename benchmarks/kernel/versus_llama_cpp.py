"""Times plain decoding of one GGUF file in monokernel and in llama.cpp, in alternating rounds on the same device.

    python benchmarks/kernel/versus_llama_cpp.py SmolLM2-1.7B-Instruct-Q4_K_M.gguf

It needs `llama-bench` on the PATH, built for CUDA if there is a GPU. Both decode the same number of tokens after a
prompt of the same length, with no speculation. Our figure is the Python API's, with sampling and delivery.
llama-bench's leaves both out, and the better of its figures with and without flash attention counts.
It prints one JSON object, with the median of the rounds.
"""

import argparse
import json
import shutil
import subprocess
from statistics import median
from typing import Any

import torch

from monokernel import Engine, MonokernelError, Request
from monokernel.weights.gguf.source import GgufSource
from monokernel.weights.hub import locate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="a GGUF file, or owner/repo:TYPE")
    add("--prompt", type=int, default=128, help="tokens (default: %(default)s)")
    add("--tokens", type=int, default=256, help="in each answer (default: %(default)s)")
    add("--rounds", type=int, default=5)
    add("--backend", default="monokernel", help="ours (default: %(default)s)")
    args = parser.parse_args()
    if min(args.prompt, args.tokens - 1, args.rounds) < 1:
        parser.error("it takes at least one round, a prompt of one token, and an answer of two")
    if not shutil.which("llama-bench"):
        raise MonokernelError("There is no `llama-bench` command on the PATH; conda-forge's llama.cpp has it")
    if not isinstance(source := locate(args.model), GgufSource):
        raise MonokernelError(f"{args.model} is not a GGUF file")
    file = source.path

    prompt = [100 + index % 100 for index in range(args.prompt)]
    request = Request(prompt, max_tokens=args.tokens, temperature=0, ignore_eos=True, prefix_cache=False)
    options = {"backend": args.backend, "context": args.prompt + args.tokens, "speculate": False, "max_batch": 1}
    with Engine.load(args.model, **options) as engine:
        engine.generate(request)
        rounds = [(engine.generate(request), llama_bench(str(file), args)) for _ in range(args.rounds)]
        weights, note = engine.info.weights, engine.info.note
    ours, theirs = median(each.tokens_per_second for each, _ in rounds), median(each["avg_ts"] for _, each in rounds)
    result, report = rounds[-1]
    figures = {
        "model": file.name,
        "prompt_tokens": args.prompt,
        "tokens": args.tokens,
        "monokernel": {
            "backend": result.backend,
            "device": result.device,
            "weights": weights,
            "note": note,
            "tokens_per_second": ours,
        },
        "llama.cpp": {
            "build": report["build_commit"],
            "backend": report["backends"],
            "device": report["gpu_info"] or report["cpu_info"],
            "flash_attention": bool(report["flash_attn"]),
            "tokens_per_second": theirs,
        },
        # Only where both ran on the same kind of device.
        "speed_up": ours / theirs if ("CUDA" in report["backends"]) == torch.cuda.is_available() else None,
    }
    print(json.dumps(figures, indent=2))


def llama_bench(file: str, args: argparse.Namespace) -> dict[str, Any]:
    """Its faster report. Every layer goes to the GPU, and it warms up by itself."""
    sizes = ["--n-prompt", "0", "--n-depth", str(args.prompt), "--n-gen", str(args.tokens), "--repetitions", "3"]
    command = ["llama-bench", "--model", file, *sizes, "-ngl", "999", "--flash-attn", "0,1", "--output", "json"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise MonokernelError(f"llama-bench failed: {run.stderr[-1000:]}")
    return max(json.loads(run.stdout), key=lambda report: report["avg_ts"])


if __name__ == "__main__":
    try:
        main()
    except MonokernelError as error:
        raise SystemExit(str(error)) from None
