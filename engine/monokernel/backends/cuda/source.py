"""Writes the few lines that specialise a kernel: constants and types, then the include. All logic is in kernels/."""

import ctypes
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import ceil
from types import ModuleType

import torch

from ...model.lanes import Lanes
from ...model.mixers import DeltaNet
from ...paths import KERNELS
from ...reference.model import rounded
from ..ngram import proposer, table
from . import arguments, records
from .kinds import constant, declare
from .plan import Plan
from .rope import RopeLayout
from .shapes import TILE_ROWS, round_up
from .streams import STREAM_ALIGNMENT
from .tuning import KERNEL_SETTINGS

# Left to itself, the compiler might fuse a multiplication and an addition in one copy of a stage and not in another.
_OPTIONS = ("-std=c++17", "-fmad=false", f"-I{KERNELS}")


@dataclass(frozen=True)
class Program:
    """A kernel's text, and the shape of its launches."""

    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    cooperative: bool = False
    options: tuple[str, ...] = _OPTIONS
    rows: int = 1  # Of `blocks` each: the grid's second dimension.


def decode_program(plan: Plan) -> Program:
    tuning = plan.tuning
    source = _render("decode", decode_config(plan), arguments.Launch, arguments.AcceptanceStats)
    level = tuning.register_level if plan.step_tokens == 1 else tuning.multi_register_level
    options = _OPTIONS if level is None else (*_OPTIONS, f"--ptxas-options=--register-usage-level={level}")
    return Program("decode", source, plan.blocks, plan.threads, plan.shared_bytes, True, options, plan.card_ranks)


def link_test_program(plan: Plan) -> Program:
    source = _render("link_test", decode_config(plan), arguments.LinkTest)
    return Program("link_test", source, plan.blocks, 32 * plan.tuning.warps, cooperative=True, rows=plan.card_ranks)


def decode_config(plan: Plan) -> str:
    """All that the decode kernel is told of a model and a card."""
    tuning = plan.tuning
    planned = ("tma", "slots", "slot_bytes", "shared_bytes", "mailbox_bytes", "traced", "trace_marks", "step_tokens")
    sizes: tuple[str, ...] = (
        "input_columns",
        "whole_columns",
        "input_values",
        "attention_bytes",
        "logit_rows",
        "vector_values",
    )
    sizes += ("output_sets", "output_norms", "draft_log_bytes", "link_stages", "inbox_bytes")
    constants = {
        **RopeLayout(plan.spec).constants,
        **_lanes(plan.spec.lanes),
        **{name: getattr(tuning, name) for name in KERNEL_SETTINGS},
        **{name: getattr(plan, name) for name in (*planned, *sizes)},
        "true_hidden": plan.spec.hidden,
        "rms_eps": float(plan.spec.rms_eps),
        "embedding_scale": rounded(plan.spec.embedding_scale, getattr(torch, plan.dtype)),
        "softcap": float(plan.spec.softcap or 0),
        "prefetch_slots": tuning.prefetch_slots if plan.tma else tuning.portable_prefetch_slots,
        "pace_cycles": tuning.pace_cycles * plan.slot_bytes // tuning.slot_bytes,
        "in_flight": plan.slots_in_flight,
        "draft_shared_offset": plan.shared_bytes - plan.draft_shared_bytes,
        **_numbers(proposer),
        **_numbers(table),
        **_numbers(records),
        **_numbers(arguments),
    }
    return _config(plan, constants)


def repack_program(plan: Plan) -> Program:
    """For a plan with a drafter, it packs that alone."""
    source = _render("repack", _config(plan, _numbers(arguments)), arguments.Repack)
    return Program("repack", source, plan.blocks * arguments.REPACK_SHARES, arguments.REPACK_THREADS)


def moe_prefill_program(plan: Plan, staged: bool = False) -> Program:
    kind, threads, picks = plan.routed_ffn, arguments.MOE_THREADS * (1 + staged), plan.tuning.staged_picks
    rows = plan.blocks * round_up(max(matrix.max_rows(plan.blocks) for matrix in kind.mlp.values()), 2)
    groups = ceil(rows / (threads // 32 * arguments.MOE_TILES * TILE_ROWS))
    own = {"moe_threads": threads, "moe_groups": groups, "moe_staged": staged, "staged_picks": picks}
    own["moe_resident_blocks"] = 1 if staged else 4
    source = _render("moe_prefill", _config(plan, _numbers(arguments) | own), arguments.MoePrefill)
    if staged:  # A pick has its number, and 64 bytes in each part of two stages.
        shared = picks * (4 + 2 * arguments.MOE_STAGE_PARTS * 64)
        return Program("moe_prefill", source, kind.experts * groups, threads, shared)
    return Program("moe_prefill", source, kind.experts * groups * arguments.MOE_SHARES, threads)


def delta_prefill_program(plan: Plan) -> Program:
    net = next(kind.mixer for kind in plan.spec.kinds if isinstance(kind.mixer, DeltaNet))
    source = _render("delta_prefill", decode_config(plan), arguments.DeltaPrefill)
    return Program("delta_prefill", source, net.out_dim // 32, arguments.DELTA_THREADS, arguments.DELTA_SHARED_BYTES)


def pointwise_program(plan: Plan) -> Program:
    blocks, threads = 4 * plan.gpu.sms, arguments.POINTWISE_THREADS
    constants = {
        **_numbers(arguments),
        "pointwise_blocks": blocks,
        "holds_addresses": True,
        "short_of_registers": False,
    }
    config = [
        *_declared(constants),
        '#include "formats/half.cuh"',
        f"using Half = {'F16' if plan.dtype == 'float16' else 'Bf16'};",
    ]
    return Program(
        "pointwise", _render("pointwise", "\n".join(config), arguments.Pointwise), blocks, threads, threads // 8
    )


def _lanes(lanes: Lanes | None) -> dict[str, float]:
    own = lanes or Lanes(count=1, delay=0, early_sum=False, early_scale=1.0, head="split")
    return {
        "lanes": lanes is not None,
        "lane_delay": own.delay,
        "lane_early_sum": own.early_sum,
        "lane_early_scale": float(own.early_scale),
        "lanes_merge": own.head != "split",
        "lane_mean": own.head == "mean",
    }


def _numbers(module: ModuleType) -> dict[str, int]:
    public = {name: value for name, value in vars(module).items() if name.isupper() and not name.startswith("_")}
    return {name.lower(): value for name, value in public.items() if type(value) is int}


def _config(plan: Plan, own: Mapping[str, float]) -> str:
    older, holds = plan.gpu.capability < (9, 0), plan.step_tokens > 1 and plan.tuning.multi_holds_addresses
    constants = {
        "layers": len(plan.spec.layers),
        "hidden": plan.hidden,
        "vocab": plan.spec.vocab,
        "state_values": plan.spec.state_values,
        "routed": plan.spec.experts is not None,
        "drafter": plan.drafter is not None,
        "blocks": plan.blocks,
        "ranks": plan.ranks,
        "card_ranks": plan.card_ranks,
        "holds_addresses": holds,
        # Older cards keep less in uniform registers, and the multi-token kernel has two copies of every stage.
        "short_of_registers": older or (plan.step_tokens > 1 and not holds),
        "stream_alignment": STREAM_ALIGNMENT,
        **own,
    }
    return "\n".join([*_declared(constants), *declare(plan), ""])


def _declared(constants: Mapping[str, float]) -> list[str]:
    return [f"[[maybe_unused]] {constant(*item)}" for item in constants.items()]


def _render(name: str, config: str, *structs: type[ctypes.Structure]) -> str:
    check = 'static_assert(sizeof({}) == {}, "arguments.py is out of step");'
    sizes = (check.format(struct.__name__, ctypes.sizeof(struct)) for struct in structs)
    return "\n".join([f"// {_digest(name)}", config, f'#include "{name}.cuh"', *sizes, ""])


@cache
def _digest(name: str) -> str:
    """CuPy's cache does not look inside included files, so their digest goes into the source."""
    others = {path.stem for path in KERNELS.glob("*.cuh")} - {name}  # Each is a kernel, which no other includes.
    paths = (
        path
        for path in sorted(KERNELS.rglob("*.cuh"))
        if path.relative_to(KERNELS).parts[0].removesuffix(".cuh") not in others
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
