"""`monokernel generate`."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ...errors import RequestError
from ...files import read_text
from ...request import Delta, Request, Result, tokens_per_step
from ...runtime.info import kv_label, speculation_note
from ...text.tools import call_json
from .inputs import TEXT_LIMIT, read_prediction, read_stdin
from .terminal import StderrProgress, say

# A terminal obeys control characters, so it is shown a stand-in for each but tab and newline.
_INERT = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"} | {0x0D: ""}


def run(args: Namespace) -> int:
    request = _request(args)
    from .loading import load_engine  # After the request is checked: importing torch takes seconds.

    with load_engine(args) as engine, engine.stream(request) as stream:
        with StderrProgress() as show:
            for done in stream.prefill_progress():
                show("Reading the prompt", done, stream.prompt_tokens)
        result = next(delta.result for delta in stream if delta.result) if args.json else _show(stream)
    info = engine.info
    note = speculation_note(info.backend, info.one_pass) if result.speculated else None
    if args.json:
        fields = {name: value for name, value in asdict(result).items() if name != "logprobs"}
        fields |= {"tokens_per_step": tokens_per_step(result), "speculation_note": note}
        fields |= {"model": info.model, "weights": info.weights, "max_batch": info.max_batch, "drafter": info.drafter}
        fields |= {"gpus": info.gpus, "ranks": info.ranks, "kv": info.kv}
        print(json.dumps(fields), flush=True)
    for line in filter(None, [note, *result.notes]):
        say(line)
    if request.constraints and result.finish_reason == "length":
        say("The answer reached its limit of tokens, so it may be incomplete and invalid.")
    say(f"{_timings(result, request)}, {info.weights} weights{kv_label(info.kv)}")
    return 0


def _show(deltas: Iterable[Delta]) -> Result:
    """Reasoning goes to stderr, so that a pipe gets the answer alone."""
    reasoning = False  # Whether a line of it is open.
    last = None  # The kind of the last block on stdout. A call has a line to itself.
    try:
        for delta in deltas:
            for event in delta.events:
                if reasoning and event.kind != "reasoning":
                    _write("\n\n", sys.stderr)
                if reasoning := event.kind == "reasoning":
                    _write(event.text, sys.stderr)
                elif event.type == "start":
                    _write("\n" if last and "call" in (last, event.kind) else "", sys.stdout)
                    last = event.kind
                elif event.text:  # A call's arguments come whole.
                    _write(call_json(event.name, event.text) if event.kind == "call" else event.text, sys.stdout)
    finally:
        _write("\n" if reasoning else "", sys.stderr)
        print(flush=True)
    assert delta.result is not None
    return delta.result


def _write(text: str, to: TextIO) -> None:
    print(text.translate(_INERT) if to.isatty() else text, end="", file=to, flush=True)


def _request(args: Namespace) -> Request:
    text = read_stdin() if args.prompt == "-" else args.prompt
    chat = [{"role": "system", "content": args.system}, {"role": "user", "content": text}]
    return Request(
        text if args.system is None else chat,
        raw=args.raw,
        max_tokens=args.max_tokens,
        stop=tuple(args.stop),
        ignore_eos=args.ignore_eos,
        speculate=args.speculate,
        prediction=None if args.prediction is None else read_prediction(args.prediction, text),
        json_schema={"type": "object"} if args.json_object else _read_json(args.json_schema, "json_schema"),
        regex=args.regex,
        tools=_read_json(args.tools, "tools"),
        tool_choice=args.tool_choice if args.tool_choice in ("auto", "required") else {"name": args.tool_choice},
        logit_bias=dict(args.logit_bias),
        **args.sampling,
    )


def _read_json(path: Path | None, field: str) -> Any:
    if path is None:
        return None
    name, error = f"--{field.replace('_', '-')} {path}", partial(RequestError, field=field)
    text = read_text(path, TEXT_LIMIT, error, name)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is not valid JSON: {cause}") from None
    if value is None:  # It would pass for an option left out.
        raise error(f"{name} holds only null")
    return value


def _timings(result: Result, request: Request) -> str:
    parts = [f"{result.prompt_tokens:,} prompt tokens, {len(result.token_ids):,} new ({result.finish_reason})"]
    if result.first_token_ms is not None:
        parts.append(f"first token in {result.first_token_ms:,.1f} ms")
    if result.tokens_per_second is not None:
        parts.append(f"{result.tokens_per_second:,.1f} tokens/s")
    if not result.speculated:
        parts.append("speculation off")
    elif (per_step := tokens_per_step(result)) is not None:
        parts.append(f"{per_step:.2f} tokens a step with speculation")
    if request.prediction is not None:
        accepted, rejected = result.accepted_prediction_tokens, result.rejected_prediction_tokens
        parts.append(f"{accepted:,} predicted tokens accepted, {rejected:,} rejected")
    if result.bandwidth_share is not None:
        parts.append(f"{result.bandwidth_share:.0%} of memory bandwidth")
    return "; ".join([*parts, f"seed {result.seed}", f"{result.backend} on {result.device}"])
