"""The structs that the kernels take, and the numbers that both sides must agree on."""

import ctypes
from ctypes import c_float, c_int, c_uint64, c_void_p

from .plan import TOKEN_BITS

MOST_EOS = 8  # The host tests for any more.
IN_PROMPT = 1 << 30
NO_TOKEN = (1 << TOKEN_BITS) - 1  # The record of a step whose logits were not finite.
FAULT_HAND_OFF, FAULT_WEIGHTS = 1, 2
REPACK_THREADS, REPACK_SHARES = 256, 16


class Launch(ctypes.Structure):
    """kernels/launch.cuh describes the fields."""

    _fields_ = (
        *((name, c_void_p) for name in ("streams", "vectors", "final_norm", "embedding", "rope", "windows", "cache")),
        *((name, c_void_p) for name in ("mail", "inputs", "seen", "logits", "trace", "records", "stop", "fault")),
        *((name, c_uint64) for name in ("seed", "budget_ns")),
        *((name, c_int) for name in ("context", "position", "steps", "given", "vocab", "top_k")),
        *((name, c_float) for name in ("temperature", "top_p", "min_p")),
        *((name, c_float) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")),
        ("eos", c_int * MOST_EOS),
    )


class Repack(ctypes.Structure):
    """kernels/repack.cuh describes the fields."""

    _fields_ = (
        *((name, c_void_p) for name in ("streams", "values", "scales", "zeros")),
        *((name, c_int) for name in ("layer", "pack")),
    )
