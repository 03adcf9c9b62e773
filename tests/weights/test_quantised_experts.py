"""Experts in each stored layout, and quantised at load."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from monokernel import Engine, ModelError, Request
from monokernel.quantise.at_load import quantise
from monokernel.quantise.calibration import balance, balance_expert
from monokernel.weights.formats import mxfp4
from monokernel.weights.random import RandomWeights
from tests.quantise.test_at_load import build, distance, logits
from tests.support.checkpoints import MXFP4, edit_json, load_weights, save_checkpoint, store_as_mxfp4
from tests.support.scripted import ROUTED_SPECS
from tests.weights.writers import BLOCKS, WRITERS, publish

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MLP = "model.layers.1.mlp"
SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 4, "mlp_only_layers": [0]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    new = tmp_path_factory.mktemp
    qwen = save_checkpoint(new("qwen"), "qwen3_moe", **SIZES)
    return {
        "separate": qwen,
        "fused": save_checkpoint(new("fused"), "qwen3_moe", fused=True, **SIZES),
        "fp8": publish(qwen, new("fp8"), WRITERS["fp8 blocks"])[0],
        "awq": publish(qwen, new("awq"), WRITERS["awq"])[0],
        "mxfp4": store_as_mxfp4(save_checkpoint(new("mxfp4"), "gpt_oss")),
    }


def edited(folder, target, change):
    shutil.copytree(folder, target / "edited")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, target / "edited" / "model.safetensors")
    return target / "edited"


def assert_same_weights(found, expected, device=CPU):
    for index in range(2):
        sides = (vars(weights.layer(index, device, torch.bfloat16)) for weights in (found, expected))
        assert_close(*sides, rtol=0, atol=0)
    for index in range(4):
        assert_close(
            *(weights.expert(1, index, device, torch.bfloat16) for weights in (found, expected)), rtol=0, atol=0
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("writer", ["fp8 blocks", "compressed per tensor", "awq", "gptq", "compressed int4"])
def test_published_experts_are_exactly_what_their_layout_means(saved, tmp_path, writer, device):
    folder, plain = publish(saved["separate"], tmp_path, WRITERS[writer])
    if writer == "fp8 blocks":  # As Qwen publishes it.
        exempt = ["lm_head", f"{MLP}.gate", "model.layers.1.input_layernorm"]
        edit_json(folder / "config.json", quantization_config=BLOCKS | {"modules_to_not_convert": exempt})
    weights, device = load_weights(folder), torch.device(device)
    assert_same_weights(weights, load_weights(plain), device)
    assert list(weights.quantised_layer(1, device, torch.bfloat16)[1]) == ["qkv", "out"]


def test_fp8_experts_may_be_fused_as_transformers_holds_them(saved, tmp_path):
    def fuse(tensors):
        for fused, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            for suffix in ("", "_scale_inv"):
                names = [[f"{MLP}.experts.{index}.{part}_proj.weight{suffix}" for part in parts] for index in range(4)]
                experts = [torch.cat([tensors.pop(name) for name in own]) for own in names]
                tensors[f"{MLP}.experts.{fused}_proj{suffix}"] = torch.stack(experts)

    folder = edited(saved["fp8"], tmp_path, fuse)
    assert_same_weights(load_weights(folder), load_weights(saved["fp8"]))
    config = transformers.AutoConfig.from_pretrained(folder)
    theirs = transformers.integrations.finegrained_fp8.FP8Experts(config, block_size=(128, 128)).state_dict()
    ours = load_file(folder / "model.safetensors")
    assert len(theirs) == 4
    assert all(ours[f"{MLP}.experts.{name}"].shape == tensor.shape for name, tensor in theirs.items())


@pytest.mark.parametrize("device", DEVICES)
def test_every_mxfp4_byte_at_any_scale_means_what_it_does_to_transformers(device):
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 16, 16).repeat(250, 1, 1)
    exponents = torch.arange(2, 252, dtype=torch.uint8)[:, None].repeat(1, 16)
    matrix = mxfp4.unpack(blocks.to(device), exponents.to(device))
    assert matrix.flaw() is None
    assert torch.equal(matrix.dequantise().cpu(), convert_moe_packed_tensors(blocks[None], exponents[None])[0].T)


@pytest.mark.parametrize(
    ("layout", "name", "edit", "named"),
    [
        ("separate", "experts.2.up_proj.weight", None, "lack {}"),
        ("separate", "experts.3.down_proj.weight", torch.t, r"{} has shape \[128, 256\].*\[256, 128\]"),
        ("separate", "gate.weight", lambda old: old[:3], r"{} has shape \[3, 256\]"),
        ("fused", "experts.down_proj", None, "lack {},"),
        ("fused", "experts.gate_up_proj", lambda old: old[1:], r"{} has shape \[3, 256, 256\].*\[4, 256, 256\]"),
        ("fp8", "experts.2.up_proj.weight", lambda old: old.bfloat16(), "{} is unquantised"),
        ("awq", "experts.1.gate_proj.qzeros", None, "lack {}"),
        ("mxfp4", "experts.down_proj_scales", None, "lack {}, which MXFP4"),
        ("mxfp4", "experts.gate_up_proj_bias", None, "lack {}"),
        ("mxfp4", "experts.gate_up_proj_blocks", lambda old: old.flatten(2), r"{} is U8.*\[12, 320, 2, 16\]"),
        ("mxfp4", "experts.down_proj_scales", lambda old: old | 255, "down_proj has a scale that is not a number"),
    ],
)
def test_a_missing_or_misshapen_expert_is_named(saved, tmp_path, layout, name, edit, named):
    def change(tensors):
        old = tensors.pop(f"{MLP}.{name}")
        tensors.update({f"{MLP}.{name}": edit(old)} if edit else {})

    with pytest.raises(ModelError, match=named.format(re.escape(f"{MLP}.{name}"))):
        Engine.load(edited(saved[layout], tmp_path, change), backend="pytorch")


@pytest.mark.parametrize(
    ("layout", "settings", "named"),
    [
        ("separate", BLOCKS | {"expert_dtype": "fp4"}, "fp4"),
        ("mxfp4", MXFP4 | {"modules_to_not_convert": ["model.layers.*.mlp.experts"]}, "mixed layers.*experts"),
    ],
)
def test_mixed_experts_are_refused_from_the_config_alone(saved, tmp_path, layout, settings, named):
    shutil.copy(saved[layout] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ModelError, match=named):
        Engine.load(tmp_path)


@pytest.mark.parametrize("family", ROUTED_SPECS)
def test_balancing_leaves_a_routed_model_s_function_as_it_was(family):
    spec, generator = ROUTED_SPECS[family], torch.Generator().manual_seed(0)
    model = build(RandomWeights(spec))
    before, first = logits(model), model.experts[0][0]

    def power(*names, size=spec.hidden):
        return {name: (3 * torch.randn(size, generator=generator)).exp() for name in names}

    for index, experts in enumerate(model.experts):
        shared = power("qkv", "out", "gate_up")
        model.layers[index] = balance(spec.layers[index], model.layers[index], shared)[0]
        experts[:] = [balance_expert(spec.experts, expert, shared | power("down", size=96))[0] for expert in experts]
    assert distance(model.experts[0][0]["gate_up"], first["gate_up"]) > 0.3
    assert distance(logits(model), before) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("format", "least", "most"), [("fp8", 0.02, 0.15), ("int4", 0.1, 0.45)])
@pytest.mark.parametrize("layout", ["separate", "mxfp4"])
def test_a_routed_model_quantised_at_load_is_as_near_as_its_bits_allow(saved, layout, format, least, most, device):
    """By the median token: a few change experts, and land anywhere."""
    weights, device = load_weights(saved[layout]), torch.device(device)
    found, exact = logits(build(quantise(weights, format), device)), logits(build(weights, device))
    assert least < ((found - exact).norm(dim=1) / exact.norm(dim=1)).median() < most


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_mxfp4_experts_and_their_inputs_stay_as_they_are(saved, format):
    stored = load_weights(saved["mxfp4"])
    both = quantise(stored, format)
    assert_close(*(weights.expert(1, 5, CPU, torch.bfloat16) for weights in (both, stored)), rtol=0, atol=0)
    after, before = (weights.layer(1, CPU, torch.bfloat16) for weights in (both, stored))
    assert_close((after.mlp_norm, after.router), (before.mlp_norm, before.router), rtol=0, atol=0)
    with Engine.load(saved["mxfp4"], backend="pytorch", weights=format, context=64) as engine:
        assert (engine.info.weights, engine.info.stored_weights) == (f"{format}+mxfp4", "mxfp4")
        assert len(engine.generate(Request([5, 6], max_tokens=3, ignore_eos=True)).token_ids) == 3


def test_random_mxfp4_is_the_same_in_codes_and_plain_and_as_large_as_other_noise():
    spec = ROUTED_SPECS["gpt_oss"]
    weights = RandomWeights(spec.with_experts(format="mxfp4"))
    codes = quantise(weights, None).quantised_expert(1, 2, CPU, torch.bfloat16)
    for name, matrix in weights.expert(1, 2, CPU, torch.bfloat16).items():
        assert torch.equal(codes[name].dequantise(), matrix)
        assert 0.7 < matrix.float().std() * matrix.shape[1] ** 0.5 < 1.6
        assert not torch.equal(weights.expert(1, 3, CPU, torch.bfloat16)[name], matrix)
