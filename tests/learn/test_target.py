from dataclasses import replace

import pytest
import torch

from monokernel.learn.attention import check_attention, choose_attention
from monokernel.learn.mixers import empty_slots
from monokernel.learn.target import BatchedModel
from monokernel.quantise.at_load import quantise
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.random import RandomWeights
from tests.support.families import CASES, spec_of
from tests.support.scripted import ROUTED_SPECS
from tests.support.specs import changed, make_spec

CPU = torch.device("cpu")
MODELS = {
    "plain": (make_spec(heads=4, kv_heads=2), None),
    "biases, norms and a window": (make_spec(qkv_bias=True, qk_norm=True, windows=(3, 0)), None),
    "int4": (make_spec(), "int4"),
    "experts": (ROUTED_SPECS["qwen3_moe"], None),
    "experts in fp8": (ROUTED_SPECS["qwen3_moe"], "fp8"),
    "sinks, and experts in mxfp4": (changed(ROUTED_SPECS["gpt_oss"]).with_experts(format="mxfp4"), None),
    **{case: (spec_of(case), None) for case in CASES},
    "queries that grow early": (make_spec(rope=replace(make_spec().attention.rope, query_growth=0.5, trained=3)), None),
    "latent attention in int4": (spec_of("glm4_moe_lite"), "int4"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_slot_gets_the_taps_of_the_reference(name):
    spec, format = MODELS[name]
    weights, tokens = quantise(RandomWeights(spec), format), torch.arange(30).view(3, 10) * 7
    reference, batched = Model(weights, CPU, torch.float32, 10), BatchedModel(weights, CPU, torch.float32, packed=True)
    cache, lag, found = empty_slots(spec, 3, 10, CPU, torch.float32), torch.tensor([0, 1, 2]), []
    for step in range(10):  # The later slots start late, so that positions differ.
        positions = (step - lag).clamp_min(0)
        found.append(batched.forward(tokens[range(3), positions], cache, positions, 0, (0, 1)))
    for slot in range(3):
        taps = dict.fromkeys((0, 1))
        reference.forward(tokens[slot, : 10 - slot], torch.zeros(cache_shape(spec, 10)), 0, taps=taps)
        expected = torch.stack(list(taps.values()), 1)
        torch.testing.assert_close(torch.stack(found)[slot:, slot], expected, atol=1e-3, rtol=1e-3)


def test_the_check_of_an_attention_notices_a_wrong_one():
    with pytest.raises(AssertionError):
        check_attention(lambda mixer, heads, *_: heads[:, : mixer.heads], make_spec().attention, CPU, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"head_dim": 64}, {"head_dim": 80, "sinks": True, "windows": (20,)}])
def test_tritons_attention_equals_the_plain_one(options):
    _, note = choose_attention(make_spec(**options).layers[0].mixer, torch.device("cuda"), torch.bfloat16)
    assert note is None
