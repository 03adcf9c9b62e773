"""Prefill's routed MLP. It reads the experts as they are packed and never waits for the GPU, so a graph holds it."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.activation import activate
from ...reference.experts import route
from .arguments import MoePrefill
from .packing import PackedModel, Unpacked
from .runtime import Runtime
from .source import moe_prefill_program


class PackedExperts:
    """Those of the layer that `model` last unpacked."""

    def __init__(self, model: PackedModel, most_tokens: int, runtime: Runtime) -> None:
        plan, device = model.plan, runtime.device
        self._model, self._kernel = model, runtime.compile(moe_prefill_program(plan))
        self._kind = kind = plan.routed_ffn
        self._staged_from = plan.tuning.staged_from
        self._staged = runtime.compile(moe_prefill_program(plan, staged=True)) if self._stages(most_tokens) else None
        self._hidden = plan.hidden
        self._ids = torch.arange(kind.experts + 1, dtype=torch.int16, device=device)  # The last stands for none.
        self._padding = torch.zeros(most_tokens, 1, dtype=torch.bool, device=device)
        self.chosen = torch.zeros(most_tokens, kind.active, dtype=torch.int16, device=device)  # By the latest `mix`.

    def expect(self, tokens: int) -> None:
        """From now on, rows after this many are padding: they choose no expert, and their sums mean nothing."""
        self._padding[:tokens], self._padding[tokens:] = False, True

    def mix(self, unpacked: Unpacked, x: Tensor, scored: Tensor | None = None) -> Tensor:
        """As `mix_experts`."""
        assert self._kind.routed
        outputs, weights = self.outputs(unpacked, x, scored, partial(activate, self._kind.routed))
        return (outputs[..., : x.shape[1]] * weights[..., None]).sum(1)

    def outputs(
        self, unpacked: Unpacked, x: Tensor, scored: Tensor | None, activation: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Those of each token's experts, [token, rank, padded hidden], and their weights."""
        experts, chosen = self._kind.routed, self.chosen[: len(x)]
        assert experts
        ids, weights = route(experts, unpacked.layer, x if scored is None else scored)
        chosen.copy_(ids).masked_fill_(self._padding[: len(x)], experts.count)
        groups = self.group(chosen)
        gate_up = self.multiply(unpacked, "gate_up", F.pad(x, (0, self._hidden - x.shape[1])), groups)
        return self.multiply(unpacked, "down", activation(gate_up), groups), weights

    def group(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The `picks` and `starts` of kernels/moe_prefill.cuh."""
        experts, picks = chosen.flatten().sort(stable=True)
        return picks, torch.searchsorted(experts, self._ids)

    def multiply(self, unpacked: Unpacked, matrix: str, inputs: Tensor, groups: tuple[Tensor, Tensor]) -> Tensor:
        """[token, rank, row] with biases, for [token, column] in "gate_up" and [token, rank, column] in "down"."""
        model, inputs = self._model, inputs.contiguous()
        outputs = inputs.new_empty(len(inputs), self._kind.active, self._kind.mlp[matrix].rows)
        biases = unpacked.parts[f"{matrix}_bias"]
        tensors = (model.streams, model.layer_index, *groups, inputs, biases, outputs)
        kernel = self._staged if self._staged and self._stages(len(inputs)) else self._kernel
        kernel(MoePrefill(*(tensor.data_ptr() for tensor in tensors), down=matrix == "down"))
        return outputs

    def _stages(self, tokens: int) -> bool:
        return self._staged_from is not None and tokens * self._kind.active >= self._staged_from * self._kind.experts
