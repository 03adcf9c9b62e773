"""Prefill's own kernels against what they replace."""

import pytest
import torch

from monokernel.backends.cuda.plan import Plan
from monokernel.backends.cuda.prefill import Prefill
from monokernel.backends.cuda.ranks import Ranks
from monokernel.quantise.at_load import quantise
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.random import RandomWeights
from tests.support.families import spec_of
from tests.support.specs import make_spec, routed_spec

from .rig import EVERY_PART, TOLERANCE, Edited, Widened, random_tokens, sharpen_attention
from .test_families import CASES

# In FP16, whose rounding hides little. The last has delta nets, gated attention and norms in FP32.
SPECS = {
    "dense": make_spec(1064, 50, 3, 1, 96, dtype="float16", **EVERY_PART),
    "experts": routed_spec(3, 2, 40, hidden=72, windows=(0,), dtype="float16"),
    "hybrid": spec_of("qwen3_5", **CASES["qwen3_5"][0]),
}


def residual(weights, runtime, tokens, **tuning):
    ranks = Ranks(weights, Plan(weights.spec, runtime.gpu, tuning), [runtime], len(tokens), lambda *_: None)
    return Prefill(ranks, lambda *_: None).outputs(tokens, ranks.empty_caches(len(tokens)))[:, 0]


@pytest.mark.parametrize("name", SPECS)
def test_fused_stages_leave_the_same_residual(make_runtime, name):
    weights, runtime = Edited(SPECS[name], edit_layer=sharpen_attention), make_runtime()
    tokens = random_tokens(weights.spec, 21)
    plain, found = (residual(weights, runtime, tokens, fused_prefill=fused) for fused in (False, True))
    assert not torch.equal(found, plain)  # They round in fewer places.
    assert ((found - plain).norm(dim=1) / plain.norm(dim=1)).max() < 0.003


@pytest.mark.parametrize("format", [None, "int4"])
def test_staging_the_experts_inputs_changes_no_bit(make_runtime, format, monkeypatch):
    """The experts have about 50 picks each: two runs of one pass, or two passes."""
    spec, runtime = routed_spec(3, 2, 192, hidden=128, windows=(0,), mlp_bias=True), make_runtime()
    weights, tokens = quantise(RandomWeights(spec), format), random_tokens(spec, 75)
    plain = residual(weights, runtime, tokens, staged_from=None)
    compile = runtime.compile  # From here on, the other build can't be launched.
    monkeypatch.setattr(runtime, "compile", lambda each: None if "kMoeStaged = false" in each.source else compile(each))
    assert torch.equal(residual(weights, runtime, tokens, staged_from=0, staged_picks=32 if format else 64), plain)


def test_the_delta_rule_is_the_references(make_runtime):
    """Three stretches, of which the last is short. A head has several blocks."""
    spec, runtime = spec_of("qwen3_5", **CASES["qwen3_5"][0] | {"linear_value_head_dim": 96}), make_runtime()
    weights, tokens, device = RandomWeights(spec), random_tokens(spec, 29), runtime.device
    model = Model(Widened(weights, getattr(torch, spec.dtype)), device, torch.float32, len(tokens))
    cache = torch.zeros(cache_shape(spec, len(tokens)), device=device)
    expected = model.forward(torch.tensor(tokens, device=device), cache, 0)
    error = (residual(weights, runtime, tokens) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 2 * TOLERANCE[spec.dtype]  # Prefill rounds its products too.
