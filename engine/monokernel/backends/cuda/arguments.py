"""The structs that the kernels take, and the numbers that both sides must agree on."""

import ctypes
from collections import abc
from ctypes import c_float, c_int, c_uint64, c_void_p
from typing import TypeAlias

from ..ngram.proposer import MAX_STEP_TOKENS, PRIOR_RATES

MAX_EOS = 8  # The host tests for any more.
TAP_POSITIONS = 32  # The latest, whose hidden states a sequence keeps for the drafter.
IN_PROMPT = 1 << 30
MAX_RANKS = 8
FAULT_EXCHANGE, FAULT_WEIGHTS, FAULT_SHARED_MEMORY, FAULT_RANK = 1, 2, 3, 4
REPACK_THREADS, REPACK_SHARES = 256, 16
DELTA_THREADS, DELTA_TOKENS, DELTA_SHARED_BYTES = 160, 12, 28 * 1024
POINTWISE_THREADS = 256
NORMALISE, ACTIVATE, MAKE_HEADS, GATE_HEADS, COMBINE = range(5)  # What `Pointwise` is to do.
MOE_THREADS, MOE_SHARES, MOE_TILES, MOE_STAGE_PARTS = 128, 4, 2, 4

Argument: TypeAlias = "ctypes.Structure | ctypes.Array[ctypes.Structure]"


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Sequence(ctypes.Structure):
    """kernels/common/params.cuh describes the fields."""

    _fields_ = (
        *_fields(c_void_p, "cache text prediction stats seen bias mask draft_cache taps logits records"),
        ("seed", c_uint64),
        *_fields(c_int, "first end known predicted tapped vocab top_k"),
        *_fields(c_float, "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"),
        ("eos", c_int * MAX_EOS),
        *_fields(c_int, "long_rope context"),
    )


class Link(ctypes.Structure):
    """kernels/common/params.cuh describes the fields."""

    _fields_ = (("inbox", c_void_p), ("inboxes", c_void_p * MAX_RANKS), *_fields(c_int, "inbox_count rank"))


class Launch(ctypes.Structure):
    """kernels/common/params.cuh describes the fields."""

    _fields_ = (
        *_fields(c_void_p, "streams vectors final_norm embedding rope windows mailboxes node_logits ngrams"),
        *_fields(c_void_p, "draft_log routed trace draft_streams draft_vectors draft_embedding draft_rope draft_ids"),
        *_fields(c_void_p, "stop fault"),
        ("budget_ns", c_uint64),
        *_fields(c_int, "step_tokens opening_threshold draft_threshold later_threshold"),
        *_fields(c_int, "drafting first_drafting draft_depth"),
        ("pass_threshold", c_float),
        ("count", c_int),
        ("sequences", Sequence * MAX_STEP_TOKENS),
        ("link", Link),
    )


class LinkTest(ctypes.Structure):
    """kernels/link_test.cuh describes the fields."""

    _fields_ = (("link", Link), ("results", c_void_p), ("limit_ns", c_uint64), ("rounds", c_int))


def by_card(of_ranks: abc.Sequence[ctypes.Structure], card_ranks: int) -> list[Argument]:
    """Each card's one argument: an array with an entry for each of its ranks."""
    if card_ranks == 1:
        return list(of_ranks)
    array = type(of_ranks[0]) * card_ranks
    return [array(*of_ranks[first : first + card_ranks]) for first in range(0, len(of_ranks), card_ranks)]


class AcceptanceStats(ctypes.Structure):
    """kernels/speculate/guess.cuh describes the fields."""

    _fields_ = (
        *_fields(c_int, "proposed_at shift misses drafter_misses"),
        ("drafter_guesses", c_int * 3),
        ("guesses", c_int * 8),
        ("rates", c_int * len(PRIOR_RATES)),
    )


class Repack(ctypes.Structure):
    """kernels/repack.cuh describes the fields."""

    _fields_ = (
        *_fields(c_void_p, "streams values scales zeros unquantised"),
        *_fields(c_int, "layer pack expert band"),
    )


class MoePrefill(ctypes.Structure):
    """kernels/moe_prefill.cuh describes the fields."""

    _fields_ = (
        *_fields(c_void_p, "streams layer picks starts inputs biases outputs"),
        ("down", c_int),
    )


class DeltaPrefill(ctypes.Structure):
    """kernels/delta_prefill.cuh describes the fields."""

    _fields_ = (*_fields(c_void_p, "rows vectors matrices history outputs"), ("tokens", c_int))


class Pointwise(ctypes.Structure):
    """kernels/pointwise.cuh describes the fields."""

    _fields_ = (
        *_fields(c_void_p, "outputs inputs wide weights key_weights"),
        *_fields(c_int, "operation rows columns heads kv_heads stride pitch fp32_weights"),
        ("eps", c_float),
    )
