"""The envelope of chat completions and completions: a list of choices, whole or in chunks."""

import time
from abc import abstractmethod
from collections.abc import Iterator

from ....request import Delta, Result
from ..core.encoder import Encoder, ends_in_calls
from ..core.errors import ApiError
from ..core.fields import Json
from ..core.generation import Generation
from ..core.sse import frame, frame_pieces

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity.
DONE = b"data: [DONE]\n\n"


class ChoicesEncoder(Encoder):
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, include_usage: bool) -> None:
        super().__init__(generation)
        self._include_usage = include_usage
        self._head = {"id": self.id, "created": int(time.time()), **self.provenance}
        self._scored = generation.requests[0].logprobs is not None
        self._token_bytes = generation.engine.token_bytes

    @abstractmethod
    def _whole_answer(self, index: int, result: Result) -> Json: ...

    @abstractmethod
    def _partial_answer(self, index: int, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, answer: Delta | Result) -> Json: ...

    def whole(self) -> Json:
        results = sorted(self.generation.results.items())
        choices = [self._choice(index, self._whole_answer(index, result), result) for index, result in results]
        ending = {"usage": self._usage(), "timings": self.timings()}
        return {"object": self.whole_object, **self._head, "choices": choices, **ending}

    def delta(self, index: int, delta: Delta) -> Iterator[bytes]:
        if delta.result or delta.logprobs or delta.prompt_logprobs or any(event.text for event in delta.events):
            choice = self._choice(index, self._partial_answer(index, delta), delta)
            last = delta.result is not None and self.generation.ended
            yield from self._chunk([choice], **({"timings": self.timings()} if last else {}))

    def closing(self) -> Iterator[bytes]:
        if self._include_usage:
            yield from self._chunk([], usage=self._usage(), timings=self.timings())
        yield DONE

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield frame(error.body()) + DONE

    def _chunk(self, choices: list[Json], **more: Json) -> Iterator[bytes]:
        return frame_pieces({"object": self.chunk_object, **self._head, "choices": choices, **more})

    def _choice(self, index: int, fields: Json, answer: Delta | Result) -> Json:
        choice = {"index": index, **fields, "logprobs": self._logprobs(index, answer) if self._scored else None}
        result = answer if isinstance(answer, Result) else answer.result
        if result is None:
            return {**choice, "finish_reason": None}
        reason = "tool_calls" if ends_in_calls(result) else result.finish_reason
        return {**choice, "finish_reason": reason, "seed": result.seed}

    def _usage(self) -> Json:
        prompt, cached, completion = self.generation.usage()
        accepted, rejected = self.generation.predicted()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }
