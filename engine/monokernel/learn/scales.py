"""Trains a quantised model's scales to give the exact model's predictions (distillation). Its codes stay as they are.

Calibration counts all of a matrix's outputs alike. Gradients tell which of their errors reach the logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.formats import ENCODINGS
from ..model.spec import ModelSpec
from ..options import Progress
from ..quantise.at_load import check_fit
from ..quantise.calibration import run_layer, widened_on_cpu
from ..quantise.gradients import gradient_dtype, layer_gradients
from ..reference.model import embed, rms_norm, soft_cap
from ..reference.rope import RopeTables
from ..weights.base import Layer, Weights, dtype_of
from ..weights.formats.matrix import Quantised, grouped
from ..weights.int4_store import Int4Draft, StoredInt4
from .optimisers import Adam

_RATE = 0.3  # Of a scale's logarithm, times the hidden size: in a wider model, more steps add up in each output.
_WARM_UP = 0.05  # Of the steps.
_KNEE = 0.01  # In nats. Above it a token's loss grows as the root of its KL divergence, so that a few don't rule.
_HELD_OUT = 0.04  # Of the rows.
_LOGIT_ROWS = 256  # Tokens whose logits are held at once.


def distillation_bytes(spec: ModelSpec, rows: int, length: int) -> int:
    """About the most that `distil_scales` holds on a GPU: the teacher's residuals, or else the student."""
    layers, residual = len(spec.layers), 4 * length * spec.hidden
    student = (1.4 * layers + 14) * spec.parameters_per_layer + (layers + 100) * residual
    return int(spec.vocab * (6 * spec.hidden + 24 * _LOGIT_ROWS) + max(student, (rows + 100) * residual))


@torch.no_grad()
def distil_scales(
    exact: Weights, quantised: StoredInt4, rows: Tensor, dtype: torch.dtype, progress: Progress
) -> tuple[Int4Draft, float] | None:
    """The trained weights, and the share of the KL divergence that they shed on held-out rows. None if they shed none.

    `rows` is token ids [row, position] on the device to use, and each makes one step. `dtype` has 16 bits.
    """
    (count, length), device, held = rows.shape, rows.device, max(1, round(_HELD_OUT * len(rows)))
    ropes = RopeTables(exact.spec, length, device).rows(slice(None), length)
    examples = list(zip(rows, _head_inputs(exact, rows, ropes, dtype, progress), strict=True))
    student, steps = _Student(exact, quantised, ropes, device, dtype), count - held
    rate = _RATE / exact.spec.hidden
    before = sum(student.divergence(*example) for example in examples[:held])
    for step, example in enumerate(examples[held:], 1):
        schedule = min(1, step / (_WARM_UP * steps)) * (1 - (step - 1) / steps)
        student.train(*example, torch.tensor(rate * schedule * Adam.correction(step), device=device))
        progress("Distilling scales", step, steps)
    after = sum(student.divergence(*example) for example in examples[:held])
    if not after < before:  # Or not a number.
        return None

    draft = Int4Draft()
    for index, trained in enumerate(student.layers):
        matrices = trained.matrices()
        for matrix in matrices.values():
            check_fit(matrix, f"Layer {index}")
        draft.add_layer(index, trained.stored, matrices)
    draft.add_head(quantised.quantised_head(torch.device("cpu"), dtype))
    return draft, 1 - after / before


def _head_inputs(
    exact: Weights, rows: Tensor, ropes: Sequence[Tensor | None], dtype: torch.dtype, progress: Progress
) -> list[Tensor]:
    """The teacher's, on the host. It runs a layer at a time, and is then no longer needed but for its head."""
    spec, device = exact.spec, rows.device
    embedding = exact.embedding(device, dtype)
    residuals = [embed(spec, embedding, row) for row in rows]
    for index, rope in enumerate(ropes):
        layer = widened_on_cpu(exact.layer(index, device, dtype))
        for residual in residuals:
            residual.copy_(run_layer(spec, index, layer, residual, rope)[0])
        progress("Running the teacher", index + 1, len(ropes))
    norm = exact.final_norm(device, dtype)
    return [rms_norm(residual, norm, spec.rms_eps).to(gradient_dtype(device)).cpu() for residual in residuals]


class _TrainedLayer:
    def __init__(self, spec: ModelSpec, index: int, stored: Layer, matrices: dict[str, Quantised]) -> None:
        self._spec, self._index = spec, index
        self.stored, self._matrices, self._dtype = stored, matrices, gradient_dtype(stored.attention_norm.device)
        self._vectors = {name: part.to(dtype_of(spec, name, self._dtype)) for name, part in stored.vectors().items()}
        self._log_factors = {
            name: torch.zeros_like(each.scales, dtype=torch.float32) for name, each in matrices.items()
        }
        self._adam = Adam(list(self._log_factors.values()))

    def matrices(self) -> dict[str, Quantised]:
        return {
            name: replace(matrix, scales=(matrix.scales * self._log_factors[name].exp()).to(matrix.scales.dtype))
            for name, matrix in self._matrices.items()
        }

    def forward(self, residual: Tensor, rope: Tensor | None) -> Tensor:
        return run_layer(self._spec, self._index, self._expanded(), residual, rope)[0]

    def backward(self, residual: Tensor, rope: Tensor | None, gradient: Tensor, rate: Tensor) -> Tensor:
        """Runs the layer again, takes a step, and turns its output's gradient into its input's."""
        layer, of_factors = self._expanded(), []
        gradient, own = layer_gradients(self._spec, self._index, layer, residual, rope, gradient)
        for name, matrix in self._matrices.items():
            groups = grouped(own[name] * getattr(layer, name), ENCODINGS[matrix.format].group)
            of_factors.append(groups.sum(-1, dtype=torch.float32))
        self._adam.step(of_factors, rate)
        return gradient

    def _expanded(self) -> Layer:
        plain = {name: matrix.dequantise(self._dtype) for name, matrix in self.matrices().items()}
        return Layer.without_matrices(self._vectors | plain)


class _Student:
    """Its methods take a row of tokens, and what the teacher's head reads for them."""

    def __init__(
        self,
        exact: Weights,
        quantised: StoredInt4,
        ropes: Sequence[Tensor | None],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._spec, self._ropes = exact.spec, ropes
        self._embedding, self._norm = exact.embedding(device, dtype), exact.final_norm(device, dtype)
        self._head = quantised.head(device, dtype).to(gradient_dtype(device))
        self._exact_head = (self._embedding if exact.spec.tied else exact.head(device, dtype)).to(
            gradient_dtype(device)
        )
        self.layers = [
            _TrainedLayer(exact.spec, index, *quantised.quantised_layer(index, device, dtype))
            for index in range(len(ropes))
        ]

    def divergence(self, tokens: Tensor, teacher: Tensor) -> float:
        return float(sum(each.sum() for each in self._divergences(self._residuals(tokens)[-1], teacher)))

    def train(self, tokens: Tensor, teacher: Tensor, rate: Tensor) -> None:
        *inputs, last = self._residuals(tokens)
        with torch.enable_grad():
            for divergences in self._divergences(last.requires_grad_(), teacher):
                torch.autograd.backward((divergences + _KNEE).sqrt().sum())
        gradient = last.grad
        assert gradient is not None
        for layer, residual, rope in reversed(list(zip(self.layers, inputs, self._ropes, strict=True))):
            gradient = layer.backward(residual, rope, gradient, rate)

    def _residuals(self, tokens: Tensor) -> list[Tensor]:
        """Before each layer, and after the last."""
        residuals = [embed(self._spec, self._embedding, tokens)]
        for layer, rope in zip(self.layers, self._ropes, strict=True):
            residuals.append(layer.forward(residuals[-1], rope))
        return residuals

    def _divergences(self, residual: Tensor, teacher: Tensor) -> Iterator[Tensor]:
        """Of a few tokens at a time. Nobody reads what follows from the first alone, so that is left out."""
        teacher = teacher.to(residual.device)
        for start in range(1, len(residual), _LOGIT_ROWS):
            own = slice(start, start + _LOGIT_ROWS)
            inputs = rms_norm(residual[own], self._norm, self._spec.rms_eps).to(self._head.dtype)
            found, wanted = (
                soft_cap(self._spec, F.linear(x, head).float()).log_softmax(1)
                for x, head in ((inputs, self._head), (teacher[own], self._exact_head))
            )
            yield F.kl_div(found, wanted, reduction="none", log_target=True).sum(1)
