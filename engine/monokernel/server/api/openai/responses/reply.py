"""A response and its events. Each block of the answer is one output item."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from .....request import Block, BlockEvent, Delta
from ...core.encoder import Encoder, Plan
from ...core.encoding import Encoded, Rows, json_pieces, new_id
from ...core.errors import ApiError, unsupported
from ...core.fields import Json
from ...core.generation import Generation
from ...core.notes import Notes
from ...core.sse import frame_pieces
from ...core.turn import History, codec_of
from .items import ITEMS, record
from .options import NO_LOGPROBS, Conversation, ResponsesOptions
from .store import Store, Stored
from .tools import Toolbox

if TYPE_CHECKING:
    from ..... import Engine

# For each type of item: its ids' prefix, the stem of its text's events, and the field that holds that text.
_KINDS = {
    "message": ("msg_", "output_text", "text"),
    "reasoning": ("rs_", "reasoning_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


def plan(store: Store, options: ResponsesOptions, engine: "Engine", notes: Notes) -> Plan:
    if "message.output_text.logprobs" in options.include:
        raise unsupported("include", NO_LOGPROBS)
    for name, given in (("include", options.include), ("truncation", options.truncation == "auto")):
        if given:
            notes.ignore(name)
    history, toolbox = options.history(store), Toolbox(options.tools, notes)
    fields = options.request_fields(engine, notes, options.text.json_schema)
    turn = options.turn(history, toolbox)
    request = turn.request(engine, notes, max_tokens=options.max_output_tokens, stop=options.stop, **fields)

    def keep(response: Json) -> None:
        answer = (ITEMS[item["type"]].model_validate(item) for item in response["output"])
        conversation = record(answer, History(history)).finish()
        store.put(response["id"], Stored(*(b"".join(json_pieces(each)) for each in (response, Rows(conversation)))))

    encoder = partial(ResponseEncoder, store.id_prefix, options, toolbox, keep if options.store else None)
    return Plan([request], encoder)


def count_tokens(store: Store, options: Conversation, engine: "Engine", notes: Notes) -> Json:
    turn = options.turn(options.history(store), Toolbox(options.tools, notes))
    return {"object": "response.input_tokens", "input_tokens": len(turn.token_ids(engine, notes))}


class ResponseEncoder(Encoder):
    def __init__(
        self,
        id_prefix: str,
        options: ResponsesOptions,
        toolbox: Toolbox,
        keep: Callable[[Json], None] | None,
        generation: Generation,
    ) -> None:
        self.id_prefix = id_prefix
        super().__init__(generation)
        self._toolbox, self._keep = toolbox, keep
        echoed = ("instructions", "previous_response_id", "tool_choice", "parallel_tool_calls", "temperature", "top_p")
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            **self.provenance,
            **{name: getattr(options, name) for name in (*echoed, "max_output_tokens", "store", "metadata")},
            "tools": Encoded(list(toolbox.echo())),
        }
        # Storing the conversation is work of its size too, and a token is at least a byte.
        stored = 4 * generation.streams[0].prompt_tokens * options.store
        self.echoed_bytes = sum(map(len, json_pieces(self._head))) + stored
        self._output: list[Json] = []  # The items that are done.
        self._open: Json = {}
        self._text: list[str] = []
        self._sequence = -1

    def whole(self) -> Json:
        self._output = [self._item(block) for block in self.generation.results[0].blocks]
        if self._output and self._output[-1]["type"] in ("message", "reasoning") and self._cut_short():
            self._output[-1]["status"] = "incomplete"
        return self._finished()

    def opening(self) -> Iterator[bytes]:
        for kind in ("created", "in_progress"):
            yield from self._event(kind, response=self._response("in_progress"))

    def delta(self, index: int, delta: Delta) -> Iterator[bytes]:
        for event in delta.events:
            if event.kind == "call":
                if event.type == "delta":  # A call is one delta.
                    yield from self._call(self._item(Block("call", event.text, event.name)))
            else:
                yield from self._prose(event, last=delta.result is not None and event is delta.events[-1])

    def closing(self) -> Iterator[bytes]:
        response = self._finished()
        yield from self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterator[bytes]:
        problem = {"code": "server_error", "message": error.detail}
        yield from self._event("failed", response=self._response("failed", error=problem))

    def _call(self, item: Json) -> Iterator[bytes]:
        field = _KINDS[item["type"]][2]
        yield from self._start({**item, field: ""})
        yield from self._text_event("delta", delta=item[field])
        yield from self._text_event("done", **{field: item[field]})
        yield from self._stop(item)

    def _prose(self, event: BlockEvent, last: bool) -> Iterator[bytes]:
        if event.type == "start":
            item = self._item(Block(event.kind, ""))
            yield from self._start({**item, "content": []})
            yield from self._event("content_part.added", **self._place(), part=item["content"][0])
        elif event.type == "delta":
            self._text.append(event.text)
            yield from self._text_event("delta", delta=event.text)
        else:
            item = {**self._item(Block(event.kind, text := "".join(self._text))), "id": self._open["id"]}
            yield from self._text_event("done", text=text)
            yield from self._event("content_part.done", **self._place(), part=item["content"][0])
            yield from self._stop({**item, "status": "incomplete"} if last and self._cut_short() else item)

    def _start(self, item: Json) -> Iterator[bytes]:
        self._open, self._text = {**item, "status": "in_progress"}, []
        return self._event("output_item.added", output_index=len(self._output), item=self._open)

    def _stop(self, item: Json) -> Iterator[bytes]:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _text_event(self, step: str, **fields: Any) -> Iterator[bytes]:
        if self._open["type"] == "message":
            fields["logprobs"] = []
        return self._event(f"{_KINDS[self._open['type']][1]}.{step}", **self._place(), **fields)

    def _place(self) -> Json:
        place = {"item_id": self._open["id"], "output_index": len(self._output)}
        return {**place, "content_index": 0} if "content" in self._open else place

    def _event(self, kind: str, **fields: Any) -> Iterator[bytes]:
        self._sequence += 1
        name = f"response.{kind}"
        return frame_pieces({"type": name, "sequence_number": self._sequence, **fields}, name)

    def _item(self, block: Block) -> Json:
        item: Json
        if block.kind == "call":
            item = {**self._toolbox.call(block.name, block.text), "call_id": new_id("call_")}
        elif block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}
        else:
            part = {"type": "output_text", "text": block.text, "annotations": []}
            item = {"type": "message", "role": "assistant", "content": [part]}
        return {"id": new_id(_KINDS[item["type"]][0]), **item, "status": "completed"}

    def _cut_short(self) -> bool:
        return self.generation.results[0].finish_reason == "length"

    def _response(self, status: str, **fields: Any) -> Json:
        empty = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._head, "status": status, "output": self._output, **empty, **fields}

    def _finished(self) -> Json:
        """It is stored before its client learns of it, who may refer to it at once."""
        response = self._response("completed", usage=self._usage(), timings=self.timings())
        if self._cut_short():
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._keep:
            self._keep(response)
        return response

    def _usage(self) -> Json:
        prompt, cached, completion = self.generation.usage()
        tokenizer = codec_of(self.generation.engine).tokenizer
        reasoning, _ = tokenizer.encode(self.generation.results[0].reasoning, completion)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": min(len(reasoning), completion)},
            "total_tokens": prompt + completion,
        }
