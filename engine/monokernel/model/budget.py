"""The context that a model gets by default: its own, or all that fits."""

import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LEAST_CONTEXT = 2048  # Where less fits, only --context will load a model.
_STEP = 256
_MEMINFO, _CGROUP_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


def default_context(own: int, need: Callable[[int], int], room: int) -> int:
    """The longest whose `need` is within `room`. If none is, the least, for a refusal to name."""
    if need(own) <= room:
        return own
    return max(min(own, LEAST_CONTEXT), _STEP * bisect_right(range(_STEP, own, _STEP), room, key=need))


def host_bytes(swap: bool) -> int | None:
    """All of this machine's memory, or its container's. None outside Linux."""
    try:
        sizes = {name: int(size) << 10 for name, size in re.findall(r"(\w+): +(\d+) kB", _MEMINFO.read_text())}
        memory = sizes["MemTotal"]
    except (OSError, KeyError):
        return None
    with suppress(OSError, ValueError):  # A container's limit, or "max".
        memory = min(memory, int(_CGROUP_LIMIT.read_text()))
    return memory + swap * sizes.get("SwapTotal", 0)
