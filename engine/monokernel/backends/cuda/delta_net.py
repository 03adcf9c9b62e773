"""Prefill's delta rule, in a kernel of its own. The reference's chunks take some hundred launches a layer."""

import torch
from torch import Tensor

from ...reference.cache import State
from .arguments import DeltaPrefill
from .plan import Plan
from .runtime import Runtime
from .source import delta_prefill_program


class DeltaRule:
    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self._kernel = runtime.compile(delta_prefill_program(plan))

    def run(self, vectors: Tensor, projected: Tensor, state: State, read: Tensor) -> None:
        """Moves `state` past the rows that "qkv" made, and leaves in `read` what the queries find, in FP32."""
        tensors = (projected, vectors, *state, read)
        self._kernel(DeltaPrefill(*(tensor.data_ptr() for tensor in tensors), tokens=len(projected)))
        kept, channels = state.history.shape
        state.history.copy_(torch.cat([state.history, projected[-kept:, :channels]])[-kept:])
