"""Prefill's fused stages against the reference's own, which they replace."""

import pytest
import torch

from monokernel.backends.cuda.plan import Plan
from monokernel.backends.cuda.prefill import Prefill
from monokernel.backends.cuda.ranks import Ranks
from tests.support.families import spec_of
from tests.support.specs import make_spec

from .rig import EVERY_PART, Edited, random_tokens, sharpen_attention
from .test_families import CASES

# In FP16, whose rounding hides little. The second has delta nets, gated attention and norms in FP32.
SPECS = {
    "dense": make_spec(1064, 50, 3, 1, 96, dtype="float16", **EVERY_PART),
    "hybrid": spec_of("qwen3_5", **CASES["qwen3_5"][0]),
}


@pytest.mark.parametrize("name", SPECS)
def test_they_leave_the_same_residual(make_runtime, name):
    spec, runtime = SPECS[name], make_runtime()
    weights, tokens, outputs = Edited(spec, edit_layer=sharpen_attention), random_tokens(spec, 21), []
    for fused in (False, True):
        ranks = Ranks(weights, Plan(spec, runtime.gpu, {"fused_prefill": fused}), [runtime], 32, lambda *_: None)
        outputs.append(Prefill(ranks, lambda *_: None).outputs(tokens, ranks.empty_caches(32))[:, 0])
    plain, found = outputs
    assert not torch.equal(found, plain)  # They round in fewer places.
    assert ((found - plain).norm(dim=1) / plain.norm(dim=1)).max() < 0.003
