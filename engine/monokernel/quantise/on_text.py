"""Quantises a model to 4 bits against a sample of text, a layer at a time. It is too slow to do at every load."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.spec import LayerSpec, ModelSpec
from ..options import Progress
from ..reference.model import add_mlp, embed, rms_norm
from ..reference.rope import RopeTables
from ..weights.base import Layer, Weights, matrices_at
from ..weights.formats.matrix import Quantised, stack
from ..weights.int4_store import Int4Draft
from .at_load import check_fit
from .calibration import Power, balance, relative_power, run_mixer, widened_on_cpu
from .gptq import Capture, Gptq
from .least_squares import LeastSquares

# A layer's mixer or its MLP. From a batch's residual and its texts' lengths, it gives the next residual, and what each
# of its matrices read.
Sublayer = Callable[[Layer, Tensor, list[int]], tuple[Tensor, dict[str, Tensor]]]

_BATCH = 8  # Texts whose tokens are joined, so that a GPU waits for fewer launches.
_HEAD_ROWS = 16_384  # Rounded at once.
_STRENGTH = 0.1  # Of activation-aware scaling. Error feedback spares strong inputs too, so this is less than at load.


@torch.no_grad()
def quantise_on_text(
    weights: Weights,
    mix: ModelSpec,
    texts: Sequence[Tensor],
    dtype: torch.dtype,
    progress: Progress,
    capture: Capture | None = None,
) -> Int4Draft:
    """To the formats of `mix`, on the device of `texts`, which are token ids. `dtype` has 16 bits."""
    spec, device, draft = weights.spec, texts[0].device, Int4Draft()
    sample, gptq = _Sample(weights, texts, dtype), Gptq(capture)
    for index in range(len(spec.layers)):
        draft.add_layer(index, *sample.quantise_layer(index, weights.layer(index, device, dtype), mix, gptq))
        progress("Quantising", index + 1, len(spec.layers))

    draft.add_head(sample.quantise_head(weights.final_norm(device, dtype), weights.head(device, dtype), gptq))
    return draft


class _Sample:
    """Each batch's residual in the exact model and in the quantised one.

    A matrix's inputs are worked out anew when its turn comes. Keeping them would take many gigabytes.
    """

    def __init__(self, weights: Weights, texts: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._spec, self._dtype, embedding = weights.spec, dtype, weights.embedding(texts[0].device, dtype)
        self._ropes = RopeTables(weights.spec, max(map(len, texts)), embedding.device)
        batches = [list(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH)]
        self._lengths = [list(map(len, batch)) for batch in batches]
        self._exact = [embed(weights.spec, embedding, torch.cat(batch)) for batch in batches]
        self._quantised = list(self._exact)

    def quantise_layer(
        self, index: int, layer: Layer, mix: ModelSpec, gptq: Gptq
    ) -> tuple[Layer, dict[str, Quantised]]:
        """The balanced layer and its matrices. The residuals move past it."""
        spec, matrices = self._spec.layers[index], {}
        mixer, mlp = partial(self._run_mixer, index), partial(_run_mlp, spec)
        layer = balance(spec, layer, self._power(widened_on_cpu(layer), mixer, mlp), _STRENGTH)[0]
        exact = quantised = widened_on_cpu(layer)
        for sublayer, own in ((mixer, spec.mixer), (mlp, spec.ffn)):
            for name in (name for name in matrices_at(self._spec, index) if name in own.matrices(self._spec.hidden)):
                (format,) = mix.formats_of(mix.layers[index], name)
                assert format
                matrices[name] = gptq.quantise(*self._refit(index, name, sublayer, exact, quantised), format)
                check_fit(matrices[name], f"Layer {index}")
                quantised = replace(quantised, **{name: matrices[name].dequantise(exact.out.dtype)})
            for residuals, used in ((self._exact, exact), (self._quantised, quantised)):
                for place, lengths in enumerate(self._lengths):
                    residuals[place] = sublayer(used, residuals[place], lengths)[0]
        return layer, matrices

    def quantise_head(self, norm: Tensor, head: Tensor, gptq: Gptq) -> Quantised:
        """After the last layer. The head is large, so an identity is refitted in its place, and applied to slabs."""
        fit = LeastSquares(torch.eye(head.shape[1], device=head.device), of_outputs=False)
        for residuals in zip(self._exact, self._quantised, strict=True):
            originals, inputs = (rms_norm(each, norm, self._spec.rms_eps) for each in residuals)
            fit.add(inputs, originals - inputs)
        _check_sound(fit, "The LM head")
        correction, hessian = fit.solve()
        refitted = ((slab.float() @ correction).to(head.dtype) for slab in torch.split(head, _HEAD_ROWS))
        quantised = stack([gptq.quantise(slab, hessian, "fp8") for slab in refitted])
        check_fit(quantised, "The LM head")
        return quantised

    def _refit(
        self, index: int, name: str, sublayer: Sublayer, exact: Layer, quantised: Layer
    ) -> tuple[Tensor, Tensor]:
        """As `LeastSquares.solve`, for a matrix that `quantised` still holds exactly."""
        spec = self._spec.layers[index]
        # What adds straight to the residual can also cancel the error that is in it already.
        adds = name in ("out", "down") and not spec.output_norms and not spec.scaled
        fit = LeastSquares(getattr(exact, name).to(self._dtype), of_outputs=adds)
        for before, now, lengths in zip(self._exact, self._quantised, self._lengths, strict=True):
            (wanted, originals), (reached, inputs) = sublayer(exact, before, lengths), sublayer(quantised, now, lengths)
            rows = inputs[name].flatten(1).float()
            fit.add(rows, wanted - reached if adds else originals[name].flatten(1) - rows)
        _check_sound(fit, f"Layer {index}")
        return fit.solve()

    def _power(self, layer: Layer, *sublayers: Sublayer) -> Power:
        squares: dict[str, Tensor] = {}
        for residual, lengths in zip(self._exact, self._lengths, strict=True):
            for sublayer in sublayers:
                residual, inputs = sublayer(layer, residual, lengths)
                for name, values in inputs.items():
                    squares[name] = squares.get(name, 0) + values.flatten(1).float().square().sum(0)
        return {name: relative_power(each) for name, each in squares.items()}

    def _run_mixer(
        self, index: int, layer: Layer, residual: Tensor, lengths: list[int]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        runs = [
            run_mixer(self._spec, index, layer, text, self._ropes.rows(slice(len(text)), len(text))[index])
            for text in torch.split(residual, lengths)
        ]
        inputs = {name: torch.cat([own[name] for _, own in runs]) for name in runs[0][1]}
        return torch.cat([output for output, _ in runs]), inputs


def _check_sound(fit: LeastSquares, part: str) -> None:
    if not fit.is_sound():
        raise ModelError(f"{part} can't be calibrated: on the model's own text it overflows, or is silent")


def _run_mlp(spec: LayerSpec, layer: Layer, residual: Tensor, _: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
    inputs: dict[str, Tensor] = {}
    return add_mlp(spec, layer, residual, None, inputs), inputs
