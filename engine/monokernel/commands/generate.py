"""`monokernel generate`."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

from ..errors import RequestError
from ..request import Request, Result
from .terminal import say

# A terminal obeys control characters, so it is shown a stand-in for each but tab and newline.
_INERT = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"} | {0x0D: ""}


def run(args: Namespace) -> int:
    request = _request(args)
    from .loading import load_engine  # After the request is checked: importing torch takes seconds.

    with load_engine(args) as engine, engine.stream(request) as stream:
        try:
            for delta in stream:
                if not args.json:
                    print(delta.text.translate(_INERT) if sys.stdout.isatty() else delta.text, end="", flush=True)
        finally:
            if not args.json:
                print(flush=True)
    result = delta.result
    assert result is not None
    if args.json:
        fields = {name: value for name, value in asdict(result).items() if name != "logprobs"}
        print(json.dumps({**fields, "model": engine.info.model, "weights": engine.info.weights}), flush=True)
    say(f"{_timings(result)}, {engine.info.weights} weights")
    return 0


def _request(args: Namespace) -> Request:
    text = _read_stdin() if args.prompt == "-" else args.prompt
    chat = [{"role": "system", "content": args.system}, {"role": "user", "content": text}]
    return Request(
        text if args.system is None else chat,
        raw=args.raw,
        max_tokens=args.max_tokens,
        stop=tuple(args.stop),
        ignore_eos=args.ignore_eos,
        **args.sampling,
    )


def _read_stdin() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"The prompt on stdin is not UTF-8 text (see byte {error.start}).", "prompt") from None


def _timings(result: Result) -> str:
    parts = [f"{result.prompt_tokens:,} prompt tokens, {len(result.token_ids):,} new ({result.finish_reason})"]
    if result.first_token_ms is not None:
        parts.append(f"first token in {result.first_token_ms:,.1f} ms")
    if result.tokens_per_second is not None:
        parts.append(f"{result.tokens_per_second:,.1f} tokens/s")
    if result.bandwidth_share is not None:
        parts.append(f"{result.bandwidth_share:.0%} of memory bandwidth")
    return "; ".join([*parts, f"seed {result.seed}", f"{result.backend} on {result.device}"])
