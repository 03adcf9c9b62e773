"""Any quantised matrix on its way to plain weights, whether or not the kernel has its format."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grouped:
    """A weight is its code times its group's scale, plus its group's offset. A row's last group may be short."""

    codes: Tensor  # [rows, columns]: integers or floats.
    group: int  # Columns that share a scale.
    scales: Tensor  # FP32 [rows, groups].
    offsets: Tensor | None = None  # The same.

    def widen(self) -> Tensor:
        """In FP32, which holds the product of a code and a 16-bit scale exactly."""
        rows, columns = self.codes.shape
        values = torch.empty(rows, self.scales.shape[1], self.group, device=self.codes.device)
        plain = values.flatten(1)[:, :columns].copy_(self.codes)
        values.mul_(self.scales[..., None])
        if self.offsets is not None:
            values.add_(self.offsets[..., None])
        return plain
