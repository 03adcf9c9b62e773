"""Delayed tensor parallelism: a model that was trained as several lanes, each with a residual of its own."""

from dataclasses import dataclass
from typing import Literal

# What the LM head multiplies, where R is the final norm and x_l is lane l's last residual:
# R(sum of x_l); the mean of R(x_l); or, for the l-th equal run of the vocabulary, R(x_l).
HeadForm = Literal["sum", "mean", "split"]


@dataclass(frozen=True)
class Lanes:
    """Lane l has the l-th run of each layer's heads and MLP channels, and starts from the token's embedding.

    After each stage a lane adds its own output, and the other lanes' outputs of that stage `delay` layers before.
    The first `delay` layers have none of those.
    """

    count: int
    delay: int
    early_sum: bool  # Whether a lane adds all lanes' present outputs in those layers,
    early_scale: float  # or else its own, times this.
    head: HeadForm
