"""Quantises a model to 4 bits against a sample of text, a layer at a time. It is too slow to do at every load."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.spec import ModelSpec
from ..options import Progress
from ..reference.model import embed, rms_norm
from ..reference.rope import RopeTables
from ..weights.base import Weights, matrices_at
from ..weights.formats import fp8
from ..weights.int4_store import Int4Draft
from .at_load import check_fit
from .calibration import balance, relative_power, run_layer
from .gptq import Capture, Gptq

# Other text drives other inputs, in other patterns. So each one's mean square gains these shares:
_DAMPING = 0.25  # of their median,
_SHRINKAGE = 0.2  # and of itself.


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
    spec, device, draft, gptq = weights.spec, texts[0].device, Int4Draft(), Gptq(capture)
    ropes, embedding = RopeTables(spec, max(map(len, texts)), device), weights.embedding(device, dtype)
    residuals = [embed(spec, embedding, text) for text in texts]
    del embedding
    for index in range(len(spec.layers)):
        layer = weights.layer(index, device, dtype)
        working = layer.widened() if device.type == "cpu" else layer  # Most CPUs only emulate 16-bit products.
        widths = {name: getattr(layer, name).shape[1] for name in matrices_at(spec, index)}
        sums = {name: torch.zeros(width, width, device=device) for name, width in widths.items()}
        for place, residual in enumerate(residuals):
            rope = ropes.rows(slice(len(residual)), len(residual))[index]
            residuals[place], inputs = run_layer(spec, index, working, residual, rope)
            for name, total in sums.items():
                rows = inputs[name].flatten(1).float()
                total.addmm_(rows.T, rows)
        if not all(each.isfinite().all() and each.diagonal().median() > 0 for each in sums.values()):
            raise ModelError(f"Layer {index} can't be calibrated: on the model's own text it overflows, or is silent")
        power = {name: relative_power(each.diagonal()) for name, each in sums.items()}
        layer, balanced = balance(spec.layers[index], layer, power)
        matrices = {}
        for name, total in sums.items():
            (format,) = mix.formats_of(mix.layers[index], name)
            assert format
            hessian = _hessian(total, (balanced[name] / power[name]).sqrt())
            matrices[name] = gptq.quantise(getattr(layer, name), hessian, format)
            check_fit(matrices[name], f"Layer {index}")
        draft.add_layer(index, layer, matrices)
        progress("Quantising", index + 1, len(spec.layers))

    norm = weights.final_norm(device, dtype)
    squares = torch.stack([rms_norm(residual, norm, spec.rms_eps).float().square().sum(0) for residual in residuals])
    head = fp8.quantise_finely(weights.head(device, dtype), relative_power(squares.sum(0)))
    check_fit(head, "The LM head")
    draft.add_head(head)
    return draft


def _hessian(sums: Tensor, shrunk: Tensor) -> Tensor:
    """In place of `sums`. Balancing multiplied the inputs by `shrunk`."""
    hessian = sums.mul_(shrunk).mul_(shrunk[:, None])
    hessian /= hessian.diagonal().median()
    hessian.diagonal().mul_(1 + _SHRINKAGE).add_(_DAMPING)
    return hessian
