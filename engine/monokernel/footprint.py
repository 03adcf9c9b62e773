"""The GPU memory that the kernel needs for a model, from its spec alone."""

from .spec import ModelSpec

UNPACKED_EXPERTS = 16  # How many prefill holds in 16 bits at once.
_SPARE_BYTES = 600 << 20  # For prefill's activations and the libraries' workspaces,
_ROUTING_BYTES = 600 << 20  # and as much again for its tokens grouped by expert.


def weights_bytes(spec: ModelSpec) -> int:
    return spec.weight_bytes


def cache_bytes(spec: ModelSpec, context: int) -> int:
    """One conversation's keys and values. A layer with a window keeps the whole context too."""
    return 2 * spec.layers * 2 * spec.kv_heads * context * spec.head_dim


def working_bytes(spec: ModelSpec) -> int:
    """Prefill's room: a layer's dense matrices twice over in 16 bits, and some of its experts."""
    experts = spec.experts
    mlp = 3 * spec.intermediate if experts is None or experts.dense_layers else 0
    room = _SPARE_BYTES + 2 * 2 * spec.hidden * (spec.qkv_dim + spec.q_dim + mlp)
    if experts:
        room += _ROUTING_BYTES + 2 * UNPACKED_EXPERTS * 3 * spec.hidden * experts.intermediate
    return room
