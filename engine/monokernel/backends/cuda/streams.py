"""The formats of a build's matrices, and where its weights lie: kernels/pipeline/layout.cuh and mixed.cuh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from ...model.spec import OF_EXPERTS, Format, LayerSpec
from .layers import FfnKind, LayerKind
from .mixers import AnyMixer
from .shapes import Matrix, round_up

if TYPE_CHECKING:
    from .plan import Plan

STREAM_ALIGNMENT = 256
Bands = tuple[tuple[int, Format | None], ...]  # Each one's last row plus 1, and its format.
Part = AnyMixer | FfnKind


@dataclass(frozen=True)
class Slot:
    """A matrix of one mixer or FFN, in all the layers that have it."""

    formats: tuple[Format | None, ...]
    most_bands: int
    column: int  # Of kBands, if it has several formats.


class Streams:
    def __init__(self, plan: "Plan") -> None:
        self._spec, self._head, self._blocks = plan.spec, plan.head, plan.blocks
        self._kinds = [plan.kinds[index] for index in plan.schedule]

    def matrices(self, layer: int) -> dict[str, tuple[Matrix, Bands]]:
        """Those of its stream in order, and then an expert's, whose names begin with OF_EXPERTS."""
        return self._layers[layer]

    @cached_property
    def slots(self) -> dict[tuple[Part, str], Slot]:
        seen: dict[tuple[Part, str], list[Bands]] = {}
        for layer in range(len(self._kinds)):
            for key, bands in self._keyed(layer):
                seen.setdefault(key, []).append(bands)
        slots, column = {}, 0
        for key, layers in seen.items():
            # The first stands for them all where only the shape matters, so it is a quantised one.
            formats = sorted({format for bands in layers for _, format in bands}, key=lambda each: (not each, each))
            slots[key] = slot = Slot(tuple(formats), max(map(len, layers)), column)
            column += slot.most_bands * (len(formats) > 1)
        return slots

    @property
    def mixed(self) -> bool:
        return any(len(slot.formats) > 1 for slot in self.slots.values())

    @property
    def band_table(self) -> list[list[int]]:
        """kBands."""
        width = sum(slot.most_bands for slot in self.slots.values() if len(slot.formats) > 1)
        table = [[0] * width for _ in self._kinds]
        for layer, row in enumerate(table):
            for key, bands in self._keyed(layer):
                slot = self.slots[key]
                for index, (end, format) in enumerate(bands if len(slot.formats) > 1 else ()):
                    row[slot.column + index] = end << 8 | slot.formats.index(format)
        return table

    @cached_property
    def offsets(self) -> list[list[int]]:
        """The list that begins the streams, where formats are `mixed`."""
        end, table = 8 * (self._blocks + 1) * (len(self._kinds) + 2), []
        for sizes in self._sizes:
            table.append(list(accumulate(sizes, initial=round_up(end, STREAM_ALIGNMENT))))
            end = table[-1][-1]
        return table

    @property
    def total_bytes(self) -> int:
        """With the experts, with space to align each stream, and for a read past the last short tile."""
        packed = self.offsets[-1][-1] if self.mixed else sum(map(sum, self._sizes)) + self._blocks * STREAM_ALIGNMENT
        return packed + 2048

    @cached_property
    def _layers(self) -> list[dict[str, tuple[Matrix, Bands]]]:
        kinds = dict(zip(self._spec.layers, self._kinds, strict=True))
        distinct = {layer: self._matrices(layer, kind) for layer, kind in kinds.items()}
        return [distinct[layer] for layer in self._spec.layers]

    def _matrices(self, layer: LayerSpec, kind: LayerKind) -> dict[str, tuple[Matrix, Bands]]:
        experts = {OF_EXPERTS + name: matrix for name, matrix in kind.ffn.mlp.items() if layer.experts}
        found = {}
        for name, matrix in (kind.stream | experts).items():
            rows, formats = zip(*self._spec.bands(layer, name), strict=True)
            ends = (*accumulate(rows[:-1]), matrix.rows)  # With any padding.
            found[name] = matrix, tuple(zip(ends, formats, strict=True))
        return found

    def _keyed(self, layer: int) -> Iterator[tuple[tuple[Part, str], Bands]]:
        kind = self._kinds[layer]
        for name, (_, bands) in self._layers[layer].items():
            yield (kind.mixer if name in kind.mixer.matrices else kind.ffn, name), bands

    @cached_property
    def _sizes(self) -> list[list[int]]:
        """For each block, the bytes of each layer and of the head; and then of each layer's experts, and 0."""
        known: dict[tuple[Matrix, Bands], list[int]] = {}

        def by_block(matrices: Sequence[tuple[Matrix, Bands]]) -> list[int]:
            for each in set(matrices) - set(known):
                known[each] = [self._bytes(*each, block) for block in range(self._blocks)]
            return [sum(sizes) for sizes in zip([0] * self._blocks, *(known[each] for each in matrices), strict=True)]

        columns = []
        for kind, matrices in zip(self._kinds, self._layers, strict=True):
            own = [each for name, each in matrices.items() if not name.startswith(OF_EXPERTS)]
            expert = [each for name, each in matrices.items() if name.startswith(OF_EXPERTS)]
            columns.append([*by_block(own), kind.ffn.experts * sum(by_block(expert))])
        columns.append([*by_block([(self._head, ((self._head.rows, self._head.format),))]), 0])
        return [list(row) for row in zip(*columns, strict=True)]

    def _bytes(self, matrix: Matrix, bands: Bands, block: int) -> int:
        own, total = matrix.rows_of(block, self._blocks), 0
        if len(bands) == 1:
            return replace(matrix, format=bands[0][1]).bytes_of(len(own))
        for (start, _), (end, format) in zip(((0, None), *bands), bands, strict=False):
            total += replace(matrix, format=format).bytes_of(len(range(max(start, own.start), min(end, own.stop))))
        return total
