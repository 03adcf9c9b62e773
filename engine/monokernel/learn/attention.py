"""One decode step's attention for many conversations, each at a position of its own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.spec import Attention
from ..reference.rope import rope_table, rotate


class Step(NamedTuple):
    positions: Tensor  # [slot]
    rope: Tensor  # The whole table.
    shared: int  # The positions below this hold the same keys and values in every slot.


# Takes heads [slot, (queries, keys, values), channel] before RoPE, a cache [2, slot, head, position, channel] that
# gains the keys and values, and the sinks. Gives [slot, head, channel].
Attend = Callable[[Attention, Tensor, Tensor, Step, Tensor | None], Tensor]


def attend_plainly(mixer: Attention, heads: Tensor, cache: Tensor, step: Step, sinks: Tensor | None) -> Tensor:
    turned, values = torch.split(heads, [mixer.heads + mixer.kv_heads, mixer.kv_heads], 1)
    turned = rotate(turned.transpose(0, 1), step.rope[step.positions]).transpose(0, 1).to(heads.dtype)
    queries, keys = turned[:, : mixer.heads] * mixer.head_dim**-0.5, turned[:, mixer.heads :]
    return attend_turned(queries, keys, values, cache, step.positions, mixer.window, sinks)


def attend_turned(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cache: Tensor,
    positions: Tensor,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """For heads that have had their RoPE, and queries that have had the scores' scale.

    On a GPU it reads every slot to its end, since a CUDA graph can't ask how far the longest has come.
    """
    (count, kv_heads, _), device = keys.shape, keys.device
    slots = torch.arange(count, device=device)
    cache[0][slots, :, positions], cache[-1][slots, :, positions] = keys, values
    end = int(positions.max()) + 1 if keys.is_cpu else cache.shape[3]
    behind = (positions[:, None] - torch.arange(end, device=device))[:, None, None]
    scores = (torch.unflatten(queries, 1, (kv_heads, -1)) @ cache[0, :, :, :end].mT).float()
    scores.masked_fill_((behind < 0) | (behind >= (window or end)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, kv_heads, -1, 1).expand(count, -1, -1, 1)], -1)
    mixed: Tensor = scores.softmax(-1)[..., :end].to(keys.dtype) @ cache[-1, :, :, :end]
    return mixed.flatten(1, 2)


def choose_attention(mixer: Attention, device: torch.device, dtype: torch.dtype) -> tuple[Attend, str | None]:
    """With a note if it is a fallback. Triton comes with PyTorch on Linux, but needs a C compiler."""
    if device.type != "cuda":
        return attend_plainly, None
    try:
        from .triton_attention import attend_in_triton

        check_attention(attend_in_triton, mixer, device, dtype)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return attend_plainly, f"Triton's attention can't run here ({cause}), so the model writes more slowly."
    return attend_in_triton, None


def check_attention(attend: Attend, mixer: Attention, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless it agrees with the plain one."""
    rope = rope_table(mixer.rope, 144, device)[:, : mixer.head_dim // 2].contiguous()
    step = Step(torch.tensor([100, 3, 70, 143], device=device), rope, 2)
    heads = torch.randn(4, mixer.heads + 2 * mixer.kv_heads, mixer.head_dim, device=device).to(dtype)
    cache = torch.randn(2, 4, mixer.kv_heads, 144, mixer.head_dim, device=device).to(dtype)
    cache[:, 1:, :, :2] = cache[:, :1, :, :2]
    sinks, expected_cache = torch.randn(mixer.heads, device=device).to(dtype) if mixer.sinks else None, cache.clone()
    expected = attend_plainly(mixer, heads, expected_cache, step, sinks)
    tolerance = 8 * torch.finfo(dtype).eps + 1e-5
    found = attend(mixer, heads, cache, step, sinks)
    torch.testing.assert_close((found, cache), (expected, expected_cache), atol=tolerance, rtol=tolerance)
