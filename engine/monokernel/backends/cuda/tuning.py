"""The kernel's settings, which benchmarks/kernel/tune.py times. docs/kernel.md gives their reasons."""

from dataclasses import dataclass, replace

from ...gpus import peak_bandwidth
from ...model.formats import ENCODINGS, GROUP
from ...model.kv import ring_positions
from ...model.spec import Attention, Format, ModelSpec
from ...reference.cache import position_shape
from ...reference.drafter import NOISE_SHARE, SHARPNESS
from .probe import Gpu

_FAST_MEMORY = 4e12  # Bytes a second. From here, as with quantised weights, a step of many tokens waits on exchanges.
_LONG_RING_BYTES = 128 * 1024  # Of shared memory.


@dataclass(frozen=True)
class Tuning:
    """Choices that change speed and nothing else, beyond rounding."""

    warps: int = 8
    row_multiple: int = 4  # A block's rows of the residual come in multiples of this; 0 uses every SM instead.
    # How freely ptxas spends registers on overlap, from 0 to 10; None is its own 5. Lower where that ends in spills.
    register_level: int | None = None
    multi_register_level: int | None = 2
    multi_holds_addresses: bool = False  # Let it keep what it derives from a thread's place in registers throughout.

    # Prompts. These change their rounding, so none may depend on speculation or batching.
    fed_tokens: int = 4  # The kernel takes this many itself, faster than a prefill would start.
    whole_graph_tokens: int = 256  # Up to this many, one CUDA graph prefills every layer.
    fused_prefill: bool = True  # Norms, RoPE and activations in kernels of our own.
    # From this many picks for the average expert, its inputs go through shared memory, so many at a time: a multiple of
    # 32. That changes no bit.
    staged_from: int | None = 48
    staged_picks: int = 160

    # The producer warp.
    slot_bytes: int = 16384
    in_flight_kb: int = 32  # Copies under way at once. More would queue in front of the exchanges.
    multi_in_flight_kb: int = 48  # The most in the multi-token kernel, whose ring is shorter.
    prefetch_slots: int = 0  # Slots' worth of weights to prefetch into L2 while the ring is full.
    portable_prefetch_slots: int = 0  # The same without TMA. It gained nothing, and small cards have a small L2.
    prefetch_bytes: int = 64  # That one of those prefetches is taken to bring.
    pace_cycles: int = 1200  # Between prefetches: about what an H100 takes to give every SM a whole slot.
    steady_prefetch: bool = False  # Keep that pace while the ring catches up too, and not only when it is full.

    # GEMVs.
    depth: int = 2  # K-tiles that a warp takes from the ring at a time. Even.
    quantised_depth: int = 3
    batch_rows: int = 144  # Rows whose sums are finished together.
    resident_registers: int = 96  # The most that a matrix may take to wait in registers.
    spare_kb: int = 60  # Shared memory that a dense MLP's whole vector must leave. Otherwise it comes in windows,
    single_window_columns: int = 4096  # of this many columns: a multiple of 2,048.

    # GEMVs in steps of several tokens.
    one_pass: bool = True  # Eight tokens share an MMA. Otherwise four do, and a step of up to four does less.
    multi_batch_rows: int = 48
    multi_resident_registers: int = 56
    multi_loads: int = 8  # Loads of 16 bytes that a lane waits for at once.
    window_columns: int = 2048  # Of each token's activations, that shared memory holds at a time.

    # Attention.
    short_splits: int = 8  # The most splits that the output projection merges by itself.
    split_tiles: int = 8  # Tiles of 16 positions in a short split, until there are that many splits.
    long_from: int = 2048  # Beyond this many positions, attention takes every block.
    tiles_ahead: int = 3  # Tiles that a warp prefetches into L2.
    kv_overlap: bool = False  # A warp asks for its next tile's keys and values before it is done with this one's.
    kv_streaming: bool = False  # L2 evicts keys and values first, once they have been read.
    large_cache_mb: int = 12  # While a layer reads so much of the cache, no weights are prefetched.
    bundles: bool | None = None  # Whether a tree's nodes share tasks. None leaves it to the plan.

    # Exchanges.
    count_arrivals: bool = False  # Watch a count of finished blocks before polling their data,
    arrival_slack: int = 0  # until all but this many are in.
    multi_count_arrivals: bool = True  # Where the single-token kernel does, the multi-token one does too.
    mailbox_places: int = 1  # Addresses that are timed for the mailboxes at load.
    max_polls: int = 1 << 24  # Before a wait times out: some seconds.

    # Ranks, for tests and experiments.
    host_link: bool = False  # Exchange through pinned host memory, even where device memory would do.
    link_latency_ns: int = 0  # On one card, an all-reduce's data counts as arrived only this long after it was sent.

    # A learned drafter.
    draft_format: Format | None = "int4"
    draft_sharpness: float = SHARPNESS
    draft_noise: float = NOISE_SHARE
    pass_threshold: float = 0.5  # It goes deeper while the chance that its drafts are right is above this.


# Those that the kernel reads as they are.
KERNEL_SETTINGS = (
    *("warps", "prefetch_bytes", "depth", "quantised_depth", "batch_rows", "resident_registers"),
    *("single_window_columns", "multi_batch_rows", "multi_resident_registers", "multi_loads", "window_columns"),
    *("one_pass", "split_tiles", "long_from", "tiles_ahead", "arrival_slack", "max_polls"),
    *("kv_streaming", "large_cache_mb", "kv_overlap", "steady_prefetch"),
    *("draft_sharpness", "draft_noise", "link_latency_ns"),
)


def tuning_for(spec: ModelSpec, gpu: Gpu, drafts: bool, card_ranks: int = 1) -> Tuning:
    tuning = replace(_by_size(spec, card_ranks), multi_holds_addresses=_small_heads(spec))
    # An FP8 tile leaves the registers for it. Beside a ring, larger heads would spill with the other loop.
    tuning = replace(tuning, kv_overlap=bool(spec.kv_format or (ring_positions(spec) and not _small_heads(spec))))
    if ring := ring_positions(spec):  # The padding of a short prompt must not wrap.
        tuning = replace(tuning, whole_graph_tokens=min(tuning.whole_graph_tokens, ring))
    if (
        spec.state_values
        or len(set(map(position_shape, spec.kinds))) > 1
        or any(rope.long_frequencies for rope in spec.ropes)
    ):
        tuning = replace(tuning, whole_graph_tokens=0)  # That graph has one table, and a cache of one shape.
    if spec.experts:
        # Even a short prompt activates most experts, so its prefill would be too long for one graph.
        tuning = replace(tuning, whole_graph_tokens=0, fed_tokens=16, in_flight_kb=64)
        if tuning.prefetch_slots:  # A large model.
            tuning = replace(tuning, prefetch_slots=16, count_arrivals=True, multi_holds_addresses=True)
            tuning = replace(tuning, multi_count_arrivals=spec.experts.format != "mxfp4")
    if spec.parameters_per_layer > 5e8 and not (spec.format or spec.experts) and gpu.capability == (9, 0):
        tuning = replace(tuning, in_flight_kb=96)  # Exchanges are too rare for their wait behind these to matter.
    if not all(isinstance(kind.mixer, Attention) and kind.mixer.head_dim <= 128 for kind in spec.kinds):
        tuning = replace(tuning, count_arrivals=False, quantised_depth=2)  # These mixers leave no register for either.
    if not spec.experts and spec.layer_format and (own := ENCODINGS[spec.layer_format]).group < GROUP:
        # The scales of narrow groups take registers. Otherwise, 8 bits are set as fp8 is, and fewer as int4 is.
        if own.bits == 8:
            tuning = replace(tuning, register_level=2)
        elif spec.layer_format != "q4_k":  # It gains 2.7% from the count.
            tuning = replace(tuning, count_arrivals=False)
        tuning = replace(tuning, multi_holds_addresses=False)
    if spec.experts.format if spec.experts else spec.layer_format:
        tuning = replace(tuning, window_columns=1024)  # Quantised weights leave fewer registers for the next window.
    if gpu.capability < (9, 0):  # So do Ampere and Ada, which keep less in uniform registers.
        tuning = replace(
            tuning, window_columns=1024, multi_resident_registers=32, multi_loads=4, multi_holds_addresses=False
        )
    if gpu.shared_bytes < _LONG_RING_BYTES:  # A round of three K-tiles would hold most of the ring.
        tuning = replace(tuning, quantised_depth=2)
    if tuning.prefetch_slots and gpu.capability == (9, 0):
        tuning = _for_long_contexts(tuning, spec)
        if _keeps_pace(spec, gpu) and not drafts:
            tuning = replace(tuning, steady_prefetch=True)
    return _for_drafts(tuning, spec, gpu) if drafts else tuning


def _for_long_contexts(tuning: Tuning, spec: ModelSpec) -> Tuning:
    """L2 can't hold a layer's keys and values, so those that are fetched early or kept late evict others."""
    tuning = replace(tuning, kv_streaming=not spec.experts)
    if not _usual_heads(spec) or ring_positions(spec):
        return tuning
    if spec.format or spec.experts or spec.kv_format or spec.hidden > 2048:  # Overlapping would slow them, or spill.
        return replace(tuning, tiles_ahead=2)
    return replace(tuning, tiles_ahead=1, kv_overlap=True)


def _keeps_pace(spec: ModelSpec, gpu: Gpu) -> bool:
    """Memory idles through a narrow model's exchanges, unless fewer bits or faster memory leave it time to spare."""
    narrow = _usual_heads(spec) and spec.hidden <= 2048 and not (spec.experts or spec.lanes)
    return narrow and spec.layer_format in (None, "fp8") and not _fast_memory(gpu)


def _for_drafts(tuning: Tuning, spec: ModelSpec, gpu: Gpu) -> Tuning:
    """With a learned drafter, most steps have many tokens."""
    tuning = replace(tuning, one_pass=True, bundles=_small_heads(spec))
    if spec.format or spec.experts or _fast_memory(gpu):
        return tuning
    return replace(tuning, steady_prefetch=True, pace_cycles=1050)


def _fast_memory(gpu: Gpu) -> bool:
    return (peak_bandwidth(gpu.name) or 0) >= _FAST_MEMORY


def _usual_heads(spec: ModelSpec) -> bool:
    return all(isinstance(kind.mixer, Attention) and kind.mixer.head_dim == 128 for kind in spec.kinds)


def _small_heads(spec: ModelSpec) -> bool:
    return all(isinstance(kind.mixer, Attention) and kind.mixer.head_dim <= 64 for kind in spec.kinds)


def _by_size(spec: ModelSpec, card_ranks: int) -> Tuning:
    """A small model waits only on exchanges. A large one must also keep memory busy through them."""
    if card_ranks * spec.parameters_per_layer < 8_000_000:
        return Tuning(
            fed_tokens=32,
            one_pass=False,
            mailbox_places=10,
            multi_resident_registers=72,
            draft_format=None,
        )
    # A graph can't be cancelled. A larger model's would last too long, and its layers outlast the host's work anyway.
    graphed = 256 if len(spec.layers) * spec.parameters_per_layer < 2e9 else 0
    plain = all(isinstance(kind.mixer, Attention) and not kind.mixer.qk_norm for kind in spec.kinds)
    level = 2 if not plain or spec.layer_format == "fp8" else None
    return Tuning(
        register_level=level,
        whole_graph_tokens=graphed,
        prefetch_slots=12,
        in_flight_kb=48,
        count_arrivals=spec.layer_format != "int4",
        arrival_slack=32,
        multi_batch_rows=32,
    )
