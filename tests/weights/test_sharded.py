"""The ranks' partial outputs add up to the whole model's."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from monokernel.errors import RequestError
from monokernel.model.presets import SHAPES
from monokernel.model.sharding import rank_counts, shard
from monokernel.quantise.at_load import quantise
from monokernel.reference.cache import cache_shape, layer_caches
from monokernel.reference.experts import mix_experts
from monokernel.reference.model import Model, activate, mix_positions, project
from monokernel.weights.base import QuantisedWeights
from monokernel.weights.checkpoint import Checkpoint
from monokernel.weights.random import RandomWeights
from monokernel.weights.sharded import shard_weights
from tests.support.checkpoints import load_weights, save_checkpoint
from tests.support.families import CASES, save_case, spec_of
from tests.support.mixes import RandomMix, mixed
from tests.support.specs import make_spec, routed_spec

CPU, TOKENS = torch.device("cpu"), 5
BIASED = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}
SPECS = {case: partial(spec_of, case) for case in CASES} | {
    "uneven": partial(make_spec, heads=9, kv_heads=3, intermediate=101, qk_norm=True, **BIASED),
    "seven-to-a-group": partial(make_spec, heads=14, kv_heads=2),
    "biased-experts": partial(
        routed_spec, 6, 2, 50, {"router_bias": True, "gate_limit": 1.5}, heads=8, kv_heads=2, sinks=True, **BIASED
    ),
}


def stage_outputs(weights):
    """For one input, what each layer's "out", its "down" and its experts give, before any norm."""
    spec, outputs = weights.spec, []
    model, caches = (
        Model(weights, CPU, torch.float32, TOKENS),
        layer_caches(spec, torch.zeros(cache_shape(spec, TOKENS))),
    )
    x, ropes = torch.randn(TOKENS, spec.hidden, generator=torch.manual_seed(0)), model.ropes.rows(slice(None), TOKENS)
    for index, (own, layer) in enumerate(zip(spec.layers, model.layers, strict=True)):
        shapes = own.matrices(spec.hidden) | own.vectors(spec.hidden)
        assert {name: part.shape for name, part in vars(layer).items() if part is not None and len(part)} == shapes
        mixed = mix_positions(own, layer, project(own, layer, x), ropes[index], caches[index], 0)
        outputs.append(F.linear(mixed.flatten(1), layer.out, layer.out_bias))
        if own.dense:
            inner = activate(own.dense, F.linear(x, layer.gate_up, layer.gate_up_bias))
            outputs.append(F.linear(inner, layer.down, layer.down_bias))
        if own.experts:
            outputs.append(mix_experts(own.experts, layer, x, partial(model.fetch, index)))
    return torch.stack(outputs)


def assert_adds_up(weights, ranks, read=lambda shard: shard):
    total = sum(stage_outputs(read(shard_weights(weights, rank, ranks))) for rank in range(ranks))
    torch.testing.assert_close(total, stage_outputs(weights), rtol=1e-4, atol=1e-4)  # Only the order of sums differs.


@pytest.mark.parametrize("case", SPECS)
def test_partial_outputs_add_up(case):
    weights = RandomWeights(SPECS[case]())
    counts = rank_counts(weights.spec)[1:]
    assert counts[:2] == [2, 4]
    for ranks in counts:
        assert_adds_up(weights, ranks)


@pytest.mark.parametrize(
    "save",
    [
        partial(save_checkpoint, attention_bias=True, mlp_bias=True, intermediate_size=101),
        partial(save_checkpoint, family="qwen3_moe", fused=True),
        partial(save_case, case="phi3"),
        partial(save_case, case="qwen3_next"),
        partial(save_case, case="deepseek_v3"),
    ],
)
def test_a_rank_takes_only_its_part_of_a_file(tmp_path, monkeypatch, save):
    weights, stack, widths = load_weights(save(tmp_path)), Checkpoint._stack, []

    def stacking(self, projections, part, *place):
        made = stack(self, projections, part, *place)
        widths.extend([made.shape[1]] if "down_proj" in projections[0].module and part == "weight" else [])
        return made

    assert_adds_up(weights, 4)
    monkeypatch.setattr(Checkpoint, "_stack", stacking)
    stage_outputs(weights)
    whole, widths = widths, []
    stage_outputs(shard_weights(weights, 3, 4))
    assert widths == [-(-width // 4) for width in whole] != []


class FromCodes(QuantisedWeights):
    """A shard as the kernel sees it."""

    def __init__(self, shard):
        self.spec, self.shard = shard.spec, shard
        self.quantised_layer, self.quantised_expert = shard.quantised_layer, shard.quantised_expert
        self.quantised_head = shard.quantised_head

    def embedding(self, *place):
        return self.shard.embedding(*place)

    def final_norm(self, *place):
        return self.shard.final_norm(*place)


@pytest.mark.parametrize(
    ("format", "spec"),
    [
        ("int4", make_spec(heads=6, kv_heads=3, head_dim=64, intermediate=300, windows=(0,), **BIASED)),
        ("fp8", routed_spec(4, 2, 160, {"shared": 96}, heads=4, head_dim=64, windows=(0,))),
        ("fp8", routed_spec(4, 2, 160, {"format": "mxfp4", "bias": True}, heads=4, head_dim=64, windows=(0,))),
        ("fp8", spec_of("glm4_moe_lite", v_head_dim=64, num_hidden_layers=2)),
    ],
)
def test_codes_are_cut_with_their_values(format, spec):
    weights = quantise(RandomWeights(spec), format)
    for ranks in (2, 4):
        assert_adds_up(weights, ranks, FromCodes)


def test_a_mix_of_formats_is_cut_inside_super_blocks_only_where_it_must_be():
    spec = routed_spec(3, 2, 256, hidden=256, heads=8, kv_heads=2, head_dim=64, dense_layers={0: 1024})
    formats = {"qkv": [("q4_k", None, "q6_k", None), "q5_0"], "out": ["q6_k", "int4_g32"], "down": ["q4_k", None]}
    weights = RandomMix(mixed(spec, "q6_k", **formats, experts_gate_up=[None, "q5_k"], experts_down=[None, "nvfp4"]))
    for ranks, out in ((2, "q6_k"), (4, "q6_k_short")):
        assert_adds_up(weights, ranks, FromCodes)
        own = shard_weights(weights, 1, ranks)
        matrices = own.quantised_layer(0, CPU, torch.bfloat16)[1]
        assert (matrices["out"].format, matrices["down"].format) == (out, "q4_k")
        assert own.spec.formats_of(own.spec.layers[0], "out") == (out,)


def test_the_embedding_and_the_head_stay_whole():
    whole = RandomWeights(make_spec())
    own = shard_weights(whole, 1, 2, home=CPU)
    for name in ("embedding", "head", "final_norm"):
        assert torch.equal(getattr(own, name)(CPU, torch.float32), getattr(whole, name)(CPU, torch.float32))


@pytest.mark.parametrize(("ranks", "heads", "kv_heads", "width"), [(2, 14, 2, 9472), (4, 7, 1, 4736), (8, 4, 1, 2368)])
def test_a_rank_has_its_part_and_copies_a_kv_head_where_it_must(ranks, heads, kv_heads, width):
    own = shard(SHAPES["qwen2.5-coder-7b"], ranks)
    assert (own.attention.heads, own.attention.kv_heads, own.layers[0].ffn.intermediate) == (heads, kv_heads, width)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_spec(heads=4), r"8 ways: a layer has only 4 heads. Counts that work: 1, 2, 4$"),
        (replace(make_spec(heads=8, head_dim=96), layer_format="int4"), r"inside such a group.*work: 1, 2, 4$"),
    ],
)
def test_a_refusal_names_the_counts_that_work(spec, message):
    with pytest.raises(RequestError, match=message):
        shard(spec, 8)
