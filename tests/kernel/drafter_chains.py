"""A drafter's keys and values in the kernel, beside its reference's."""

from functools import partial

import torch

from monokernel.backends.arena import Extent
from monokernel.backends.cuda.sequence import Sequence
from monokernel.backends.ngram.proposer import MAX_STEP_TOKENS
from monokernel.reference.drafter import Drafter
from monokernel.reference.drafter import cache_shape as draft_cache_shape
from monokernel.reference.model import Model, cache_shape

from .rig import Widened, poisoned_caches, random_tokens


def reference_chain(rig, weights, tokens, found):
    """The drafter's cache after `tokens`, and then after its own greedy drafts, for as many positions as `found` has.

    Rounding may swap drafts whose logits are close, so among those it follows the one that `found` has.
    """
    margin = 1.0 if rig.backend.plan.tuning.draft_format else 0.05
    depth = found.shape[2] - len(tokens) + 1
    device, count = rig.runtime.device, len(tokens) - 1
    model = Model(Widened(rig.weights, getattr(torch, rig.backend.dtype)), device, torch.float32, count)
    ids, taps = torch.tensor(tokens, device=device), dict.fromkeys(weights.spec.taps)
    model.forward(ids[:-1], torch.zeros(cache_shape(rig.spec, count), device=device), 0, taps=taps)
    drafter = Drafter(weights, model.embedding, count + depth)
    cache = torch.zeros(draft_cache_shape(weights.spec, count + depth), device=device)
    output = drafter.forward(drafter.fuse(torch.stack(list(taps.values()), 1)), ids[1:], cache, 0)[-1:]
    for position in range(count, count + depth):
        logits = drafter.logits(output)[0]
        states = drafter.next_states(output)
        close = drafter.weights.target_ids[logits >= logits.max() - margin * logits.std()]
        own = [drafter.before_attention(states, token[None], position)[2] for token in close]
        nearest = torch.stack([(entry[:, :, 0] - found[:, :, position]).norm() for entry in own]).argmin()
        output = drafter.forward(states, close[nearest][None], cache, position)
    return cache


def chain_errors(rig, drafter):
    """The worst position's, in each of three runs through prefill, catching up and a chain."""
    backend, multi = rig.backend, rig.backend.kernels.multi
    worst = []
    for seed, fed in ((0, 7), (1, 1), (2, 4)):
        tokens = random_tokens(rig.spec, 30, seed)
        cache = (caches := poisoned_caches(backend))[0]
        attached = cache.new_full(draft_cache_shape(drafter.spec, backend.context + MAX_STEP_TOKENS), torch.nan)
        extent = Extent(caches, backend.context, attached=attached)
        sequence = Sequence(rig.job(tokens, 20, speculate=True), extent, 29 - fed, rig.spec.vocab)
        sequence.taps = torch.full(backend._drafter.taps_shape, torch.nan, device=cache.device)
        read_taps = partial(backend._drafter.prefill, tokens, attached)
        backend.prefill.run(tokens[: 29 - fed], caches, 0, sequence.job.cancelled, read_taps)
        budget, multi.budget_ns = multi.budget_ns, 0  # A step a launch.
        for positions in (fed, 8):
            multi.start([sequence], max_positions=positions)
            while multi.running:
                multi.collect()
        multi.budget_ns = budget
        found = attached[:, :, :33].float()
        expected = reference_chain(rig, drafter, tokens, found)
        errors = ((found - expected).square().sum((0, 1, 3)) / expected.square().sum((0, 1, 3))).sqrt()
        worst.append(float(errors.max()))
    return worst
