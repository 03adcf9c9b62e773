"""What an engine is running, and on what."""

from dataclasses import dataclass

from ..request import Sampling


@dataclass(frozen=True)
class Info:
    model: str
    backend: str
    device: str
    weights: str  # Their format, such as "int4" or "fp8+mxfp4", or the dtype where they are unquantised.
    stored_weights: str  # What `weights` is when the model is not quantised at load.
    dtype: str  # Of activations and the KV cache, such as "bfloat16".
    real_weights: bool
    context: int
    vocab: int  # The ids below this can be generated.
    note: str | None  # Why a fallback or a conversion happened.
    weight_bytes_per_token: int
    peak_bandwidth: float | None  # Bytes per second, from the card's datasheet.
    defaults: Sampling
    speculation: bool  # Whether requests speculate, unless they say not to.
    max_batch: int  # Requests that decode at once.
    drafter: str | None = None  # The learned drafter that speculation uses: its folder or its name.
    one_pass: bool = False  # Whether the pytorch backend verifies a step's drafts together.
    gpus: int = 1  # With several, `device` says so too, and `peak_bandwidth` is their sum.
    ranks: int = 1  # The parts that the kernel runs the model in, on all the GPUs together.
    kv: str | None = None  # The KV cache's format, where that is not `dtype`.
    model_context: int | None = None  # The model's own, which `context` may be less than.


def device_label(card: str, gpus: int, ranks: int) -> str:
    """Such as "2 x NVIDIA H100" or "NVIDIA H100 as 4 ranks"."""
    return f"{gpus} x " * (gpus > 1) + card + f" as {ranks} ranks" * (ranks > gpus)


def kv_label(kv: str | None) -> str:
    """It follows the weights' format, wherever that is named."""
    return f", {kv} KV cache" if kv else ""


def speculation_note(backend: str, one_pass: bool = False) -> str | None:
    """What a reader of this backend's tokens per step must know."""
    if backend != "pytorch" or one_pass:
        return None
    return "Here the pytorch backend checks drafts one token at a time, so its fewer steps save no time."
