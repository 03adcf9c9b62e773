"""Quantises a model to 4 bits against a sample of text, a layer at a time. It is too slow to do at every load."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import ModelError
from ..options import Progress
from ..reference.model import embed, rms_norm
from ..reference.rope import RopeTables
from ..weights.base import Layer, Weights, matrices_at
from ..weights.formats import fp8
from ..weights.formats.matrix import Quantised
from ..weights.int4_store import Int4Draft
from . import gptq
from .at_load import check_fit
from .calibration import balance, relative_power, run_layer

_DAMPING = 0.25  # Added to each input's mean square, as a share of their median: other text drives other inputs.


@torch.no_grad()
def quantise_on_text(weights: Weights, texts: Sequence[Tensor], dtype: torch.dtype, progress: Progress) -> Int4Draft:
    """On the device of `texts`, which are token ids. `dtype` has 16 bits."""
    spec, device, draft = weights.spec, texts[0].device, Int4Draft()
    ropes, embedding = RopeTables(spec, max(map(len, texts)), device), weights.embedding(device, dtype)
    residuals = [embed(spec, embedding, text) for text in texts]
    del embedding
    for index in range(len(spec.layers)):
        layer = weights.layer(index, device, dtype)
        working = layer.widened() if device.type == "cpu" else layer  # Most CPUs only emulate 16-bit products.
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        for place, residual in enumerate(residuals):
            rope = ropes.rows(slice(len(residual)), len(residual))[index]
            residuals[place], inputs = run_layer(spec, index, working, residual, rope)
            for name in matrices_at(spec, index):
                rows = inputs[name].flatten(1).float()
                sums[name] = torch.addmm(sums[name], rows.T, rows)
        if not all(each.isfinite().all() and each.diagonal().median() > 0 for each in sums.values()):
            raise ModelError(f"Layer {index} can't be calibrated: on the model's own text it overflows, or is silent")
        power = {name: relative_power(each.diagonal()) for name, each in sums.items()}
        layer, balanced = balance(spec.layers[index], layer, power)
        matrices = {name: _matrix(layer, name, sums[name], (balanced[name] / power[name]).sqrt()) for name in sums}
        for matrix in matrices.values():
            check_fit(matrix, f"Layer {index}")
        draft.add_layer(index, layer, matrices)
        progress("Quantising", index + 1, len(spec.layers))

    norm = weights.final_norm(device, dtype)
    squares = torch.stack([rms_norm(residual, norm, spec.rms_eps).float().square().sum(0) for residual in residuals])
    head = fp8.quantise_finely(weights.head(device, dtype), relative_power(squares.sum(0)))
    check_fit(head, "The LM head")
    draft.add_head(head)
    return draft


def _matrix(layer: Layer, name: str, sums: Tensor, shrunk: Tensor) -> Quantised:
    """Balancing multiplied its inputs by `shrunk`."""
    moments = sums.mul_(shrunk).mul_(shrunk[:, None])
    moments /= moments.diagonal().median()
    # A few inputs are thousands of times the median, and FP32's rounding of those must not outweigh the damping.
    moments.diagonal().mul_(1 + 1e-4).add_(_DAMPING)
    return gptq.quantise(getattr(layer, name), moments)
