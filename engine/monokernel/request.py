"""What a caller asks for, and the events that come back."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Message = Mapping[str, Any]
FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Request:
    """One answer to generate. A sampling option left as None takes the model's own default."""

    prompt: str | Sequence[Message] | Sequence[int]  # A user's message, a conversation, or token ids.
    _: KW_ONLY
    raw: bool = False  # Continue a string as it stands, without the chat template.
    max_tokens: int | None = None  # None runs until the end token, or until the context is full.
    temperature: float | None = None  # 0 is greedy.
    top_k: int | None = None  # 0 keeps all.
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None  # None draws one; the result reports it.
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # Report each token's log-probability, and this many likeliest tokens.
    tools: Sequence[Mapping[str, Any]] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)  # Such as enable_thinking.
    suffix: str | None = None  # Fill in the middle, between a raw prompt and this.
    prefix_cache: bool = True


@dataclass(frozen=True)
class Sampling:
    """A request's sampling options, with the model's defaults filled in."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0  # In [0, 2**64).


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities under the model itself, before penalties, temperature and truncation."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first.


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: tuple[int, ...]  # The end token is included, though it has no text.
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    seed: int
    backend: str
    device: str
    queued_ms: float
    first_token_ms: float | None  # From leaving the queue, by the host's clock.
    tokens_per_second: float | None  # By the host's clock; None with fewer than two tokens.
    bandwidth_share: float | None  # None where the device's bandwidth is unknown.
    logprobs: tuple[Logprobs, ...] = ()


@dataclass(frozen=True)
class Delta:
    """What a stream gained since its last event. The last event, and no other, holds the result."""

    text: str
    token_ids: tuple[int, ...]
    times: tuple[float, ...]  # Per token: seconds since the request left the queue, by the device's clock.
    logprobs: tuple[Logprobs, ...] = ()
    result: Result | None = None
