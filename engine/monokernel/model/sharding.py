"""Tensor parallelism: which heads and channels each rank takes, and the spec of one rank.

Every rank has the same shape. Where heads or channels don't divide, a rank with fewer is filled up with zeros.
"""

from dataclasses import astuple, dataclass, replace
from math import ceil

from ..errors import RequestError
from ..options import GPU_COUNTS
from .formats import SHORT, SUPER_BLOCK
from .mixers import Attention, DeltaNet, LatentAttention, Mixer
from .spec import GROUP, OF_EXPERTS, Experts, Format, Formats, LayerSpec, ModelSpec


@dataclass(frozen=True)
class Share:
    """A rank's run of the model's heads or channels. Zeros follow it, up to `size`."""

    start: int
    stop: int
    size: int

    def times(self, width: int) -> "Share":
        """From heads to their channels."""
        return Share(self.start * width, self.stop * width, self.size * width)


def shard(spec: ModelSpec, ranks: int) -> ModelSpec:
    """The spec of each rank. The outputs of the ranks' "out" and "down" add up to the model's."""
    if ranks == 1:
        return spec
    if reason := _obstacle(spec, ranks):
        counts = ", ".join(str(count) for count in rank_counts(spec)) or "none"
        raise RequestError(f"this model can't be split {ranks} ways: {reason}. Counts that work: {counts}", "gpus")
    layers = {layer: _shard_layer(spec, layer, ranks) for layer in set(spec.layers)}
    return spec.with_layers(layers[layer] for layer in spec.layers)


def rank_counts(spec: ModelSpec) -> list[int]:
    """Those that `shard` takes."""
    if spec.lanes:
        return [] if _obstacle(spec, spec.lanes.count) else [spec.lanes.count]
    return [count for count in GPU_COUNTS if count == 1 or not _obstacle(spec, count)]


def head_shares(mixer: Mixer, rank: int, ranks: int) -> tuple[Share, Share]:
    """A rank's heads, and the KV heads (a delta net's key heads) that serve them.

    With fewer KV heads than ranks, several ranks copy one, and divide its heads.
    """
    heads, groups = _head_counts(mixer)
    served = heads // groups
    if groups >= ranks:
        own = _deal(groups, rank, ranks)
        return own.times(served), own
    copies = ranks // groups
    group, part = rank // copies, _deal(served, rank % copies, copies)
    if group >= groups:
        return Share(0, 0, part.size), Share(0, 0, 1)
    return Share(group * served + part.start, group * served + part.stop, part.size), Share(group, group + 1, 1)


def width_share(width: int, format: Format | None, rank: int, ranks: int) -> Share:
    """A rank's channels of an MLP whose "down" has this format. Columns that share a scale stay together."""
    unit = _column_unit(format)
    share = _deal(ceil(width / unit), rank, ranks).times(unit)
    return replace(share, start=min(share.start, width), stop=min(share.stop, width))


def value_width(mixer: Mixer) -> int:
    """The columns of "out" that one head has."""
    return mixer.head_dim if isinstance(mixer, Attention) else mixer.value_dim


def _deal(count: int, rank: int, ranks: int) -> Share:
    return Share(ceil(count * rank / ranks), ceil(count * (rank + 1) / ranks), ceil(count / ranks))


def _column_unit(format: Format | None) -> int:
    return GROUP if format else 1


def _head_counts(mixer: Mixer) -> tuple[int, int]:
    if isinstance(mixer, DeltaNet):
        return mixer.value_heads, mixer.key_heads
    return mixer.heads, mixer.heads if isinstance(mixer, LatentAttention) else mixer.kv_heads


def _shard_layer(spec: ModelSpec, layer: LayerSpec, ranks: int) -> LayerSpec:
    heads, groups = (share.size for share in head_shares(layer.mixer, 0, ranks))
    mixer, ffn = layer.mixer, layer.ffn
    if isinstance(mixer, Attention):
        mixer = replace(mixer, heads=heads, kv_heads=groups)
    elif isinstance(mixer, DeltaNet):
        mixer = replace(mixer, value_heads=heads, key_heads=groups)
    else:
        mixer = replace(mixer, heads=heads)
    dense = width_share(layer.dense.intermediate, spec.format_of("down"), 0, ranks).size if layer.dense else 0
    if isinstance(ffn, Experts):
        ffn = replace(ffn, intermediate=width_share(ffn.intermediate, ffn.format, 0, ranks).size, shared=dense)
    else:
        ffn = replace(ffn, intermediate=dense)
    return replace(layer, mixer=mixer, ffn=ffn, formats=_cuttable_formats(spec, layer, ranks))


def _cuttable_formats(spec: ModelSpec, layer: LayerSpec, ranks: int) -> tuple[tuple[str, Formats], ...]:
    """A matrix whose columns are cut inside its super-blocks takes a format that has none."""
    shares = {
        "out": [head_shares(layer.mixer, rank, ranks)[0].times(value_width(layer.mixer)) for rank in range(ranks)]
    }
    for name, mlp in (("down", layer.dense), (f"{OF_EXPERTS}down", layer.experts)):
        shares[name] = [
            width_share(mlp.intermediate, spec.format_of(name), rank, ranks) for rank in range(ranks) if mlp
        ]
    formats = dict(layer.formats)
    for name, own in shares.items():
        (format,) = spec.formats_of(layer, name)
        if format in SHORT and any(edge % SUPER_BLOCK for share in own for edge in astuple(share)):
            formats[name] = (SHORT[format],)
    return tuple(formats.items())


def _obstacle(spec: ModelSpec, ranks: int) -> str | None:
    if lanes := spec.lanes:
        if ranks != lanes.count:
            return f"each of its {lanes.count} lanes is a rank"
        width = spec.layers[0].ffn.intermediate
        if width_share(width, spec.format_of("down"), 0, ranks).size * ranks != width:
            return "a lane's MLP ends inside a group of quantised weights that share a scale"
    for mixer in (kind.mixer for kind in spec.kinds):
        (heads, _), width, unit = _head_counts(mixer), value_width(mixer), _column_unit(spec.format_of("out"))
        if heads < ranks:
            return f"a layer has only {heads} heads"
        shares = [head_shares(mixer, rank, ranks)[0].times(width) for rank in range(ranks)]
        if any(share.start % unit or share.size % unit for share in shares):
            return (
                f"its quantised weights share a scale among {unit} columns, "
                f"and a rank's heads of {width} channels would end inside such a group"
            )
    return None
