"""Which models the kernel can run, whatever the card."""

from collections.abc import Iterator
from math import ceil

from ...model.mixers import Attention, DeltaNet, LatentAttention, Mixer
from ...model.spec import Experts, LayerSpec, ModelSpec
from ..ngram.table import TOKEN_BITS
from .mixers import NARROW_HEAD
from .shapes import PART_COLUMNS, tile_k

_MAX_EXPERTS, _MAX_ACTIVE, _MAX_GROUPS = 512, 32, 32  # A warp holds a token's scores in registers.
_WIDEST_HEAD = 512


def obstacle(spec: ModelSpec) -> str | None:
    return next(_obstacles(spec), None)


def drafter_obstacle(layer: LayerSpec) -> str | None:
    head_dim = layer.attention.head_dim
    runs = head_dim % PART_COLUMNS == 0 and head_dim <= NARROW_HEAD
    return None if runs else f"the kernel runs heads of 32, 64, 96 or 128 channels; the drafter's have {head_dim}"


def _obstacles(spec: ModelSpec) -> Iterator[str]:
    multiple = tile_k(spec.layer_format)
    for kind in spec.kinds:
        yield from _of_mixer(kind.mixer)
        matrices = kind.mixer.matrices(spec.hidden)
        if any(matrices[name][1] % multiple for name in ("q_up", "out") if name in matrices):
            quantised = "with quantised weights " * bool(spec.layer_format)
            yield f"{quantised}the kernel needs heads that total a multiple of {multiple} channels"
    if spec.experts:
        yield from _of_experts(spec.experts)
    if spec.vocab >= (1 << TOKEN_BITS) - 1:
        yield f"the kernel runs vocabularies of under 2**{TOKEN_BITS} tokens, not {spec.vocab:,}"


def _of_mixer(mixer: Mixer) -> Iterator[str]:
    if isinstance(mixer, Attention) and not _warps_share(mixer.head_dim):
        yield (
            "the kernel runs heads of a multiple of 32 channels up to 256, or of 64 up to 512; "
            f"this model's have {mixer.head_dim}"
        )
    if isinstance(mixer, LatentAttention):
        parts = (mixer.plain_dim, mixer.rope_dim)
        if not _warps_share(mixer.kv_rank) or any(part % PART_COLUMNS for part in parts) or mixer.value_dim % 2:
            yield (
                f"the kernel runs a latent of up to {_WIDEST_HEAD} channels, and it and a query's parts in multiples "
                f"of 32; this model's have {mixer.kv_rank}, {mixer.plain_dim} and {mixer.rope_dim}"
            )
    if isinstance(mixer, DeltaNet):
        sizes = (mixer.key_dim, mixer.value_dim)
        if (
            any(size % PART_COLUMNS or size > NARROW_HEAD for size in sizes)
            or mixer.conv_width < 2
            or mixer.value_heads % 2
        ):
            yield (
                "the kernel runs delta nets with a convolution, an even number of heads, and keys and values of 32, "
                f"64, 96 or 128 channels; this model's {mixer.value_heads} have {mixer.key_dim} and {mixer.value_dim}"
            )


def _warps_share(channels: int) -> bool:
    """Whether eight warps can each take the same number of parts of a value, or none."""
    return channels <= _WIDEST_HEAD and channels % (PART_COLUMNS * ceil(channels / (8 * PART_COLUMNS))) == 0


def _of_experts(experts: Experts) -> Iterator[str]:
    if experts.count > _MAX_EXPERTS or experts.active > _MAX_ACTIVE:
        yield (
            f"the kernel chooses up to {_MAX_ACTIVE} of {_MAX_EXPERTS} experts; "
            f"this model chooses {experts.active} of {experts.count}"
        )
    if experts.sigmoid and experts.sigmoid.groups > _MAX_GROUPS:
        yield f"the kernel routes among up to {_MAX_GROUPS} groups of experts, not {experts.sigmoid.groups}"
