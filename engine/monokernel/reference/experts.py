"""A routed layer's MLP: the tokens are grouped by expert, and only the experts that they chose are read."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.spec import Experts, SigmoidRouting
from ..weights.base import Layer
from .activation import activate

# For experts' ids, their gate_up [ids, 2 * width, hidden] and down [ids, hidden, width], valid until the next call.
Fetch = Callable[[list[int]], tuple[Tensor, Tensor]]


def route(experts: Experts, layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first, and their weights: [token, active]. Of equal scores the lower id wins."""
    assert layer.router is not None
    bias = None if layer.router_bias is None else layer.router_bias.float()
    scores, active = F.linear(x.float(), layer.router[: experts.count].float(), bias), experts.active
    if experts.sigmoid:
        assert layer.choice_bias is not None
        ids = _choose(experts.sigmoid, scores.sigmoid() + layer.choice_bias)[:, :active]
        weights = scores.gather(1, ids).sigmoid()
        total = weights.sum(1, keepdim=True) + 1e-20 if experts.renormalise else 1
        return ids, weights / total * experts.sigmoid.scale
    scores, ids = scores.sort(descending=True, stable=True)
    ids, weights = ids[:, :active], (scores[:, :active] if experts.renormalise else scores).softmax(-1)[:, :active]
    return ids, weights if layer.expert_scales is None else weights * layer.expert_scales[ids]


def _choose(routing: SigmoidRouting, merits: Tensor) -> Tensor:
    """The experts, best first, with those outside the best groups last."""
    if routing.active_groups < routing.groups:
        groups = torch.unflatten(merits, 1, (routing.groups, -1))
        passed = groups.topk(2).values.sum(-1).argsort(descending=True, stable=True)[:, routing.active_groups :]
        merits = groups.scatter(1, passed[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    return merits.argsort(descending=True, stable=True)


def mix_experts(
    experts: Experts,
    layer: Layer,
    x: Tensor,
    fetch: Fetch,
    together: int = 1,
    tally: Tensor | None = None,
    scored: Tensor | None = None,
) -> Tensor:
    """What the experts add to the residual, in FP32, for its normalised rows `x`.

    Experts are fetched and multiplied `together` at a time. `tally`, on the CPU, gains each one's count of tokens.
    The router reads `scored`, where that is not `x`.
    """
    chosen, weights = route(experts, layer, x if scored is None else scored)
    picks = chosen.cpu().flatten()  # The only wait for the GPU.
    if tally is not None:
        tally += picks.bincount(minlength=len(tally))
    groups = _group(picks, together)
    # Uploaded at once, since each upload would wait for the products before it.
    tables = torch.cat([table.flatten() for table in groups]).to(x.device)

    # Each pick has a row of its own, and padding shares the last. Adding them up in place would take atomics.
    outputs = x.new_empty(len(picks) + 1, x.shape[1])
    inputs = F.pad(x, (0, 0, 0, 1))
    for on_host, table in zip(groups, torch.split(tables, [table.numel() for table in groups]), strict=True):
        ids, rows = table.view_as(on_host)[:, 0], table.view_as(on_host)[:, 1:]
        gate_up, down = fetch(on_host[:, 0].tolist())
        inner = activate(experts, _product(inputs[rows // chosen.shape[1]], gate_up, layer.gate_up_bias, ids))
        outputs[rows] = _product(inner, down, layer.down_bias, ids)
    return (outputs[:-1].view(*chosen.shape, -1) * weights[..., None]).sum(1)


def _group(picks: Tensor, together: int) -> list[Tensor]:
    """Tables with a row for each active expert: its id, then its places in `picks`, padded with `len(picks)`.

    Experts with like numbers of tokens share a table, so little of it is padding.
    """
    ids, counts = torch.unique(picks, return_counts=True)
    steps = torch.arange(int(counts.max()))
    places = picks.argsort(stable=True)[((counts.cumsum(0) - counts)[:, None] + steps).clamp(max=len(picks) - 1)]
    table = torch.cat([ids[:, None], places.masked_fill(steps >= counts[:, None], len(picks))], 1)
    counts, busiest = counts.sort(descending=True, stable=True)
    widths = counts[::together].tolist()
    return [part[:, : 1 + width] for part, width in zip(torch.split(table[busiest], together), widths, strict=True)]


def _product(x: Tensor, matrices: Tensor, biases: Tensor | None, ids: Tensor) -> Tensor:
    if len(matrices) == 1:  # The CPU has a far faster path for one matrix.
        return F.linear(x[0], matrices[0], None if biases is None else biases[ids][0])[None]
    return torch.bmm(x, matrices.mT) if biases is None else torch.baddbmm(biases[ids, None], x, matrices.mT)
