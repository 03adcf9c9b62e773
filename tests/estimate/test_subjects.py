"""Configs of every kind, against the models that transformers builds from them."""

import json

import pytest
import torch
import transformers

from monokernel import BackendError, ModelError
from monokernel.backends.cuda.plan import Plan
from monokernel.backends.cuda.probe import Gpu
from monokernel.estimate.sizes import sizes_of
from monokernel.estimate.subjects import NAMED, of_config, of_spec
from monokernel.model.config import Config
from monokernel.model.presets import SHAPES


def config_of(family, **changes):
    return json.loads(transformers.AutoConfig.for_model(family, **changes).to_json_string(use_diff=False))


def sizes(values, weights=None, context=10_000):
    return sizes_of(of_config("M", Config(values)).model, weights, context)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gemma2", "gpt2"])
def test_a_family_that_we_do_not_run_is_marked_and_sized_within_two_percent(family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    values = config_of(family, num_hidden_layers=4)
    assert f"does not run the {family} family" in of_config("M", Config(values)).obstacle
    assert sizes(values).parameters == pytest.approx(model.num_parameters(), rel=0.02)


@pytest.mark.parametrize(("family", "active"), [("mixtral", 12.9e9), ("deepseek_v3", 37e9)])
def test_its_active_size_is_the_published_one(family, active):
    assert sizes(config_of(family)).active_parameters == pytest.approx(active, rel=0.02)


def test_its_cache_follows_its_attention():
    assert sizes(config_of("deepseek_v3")).kv_bytes_per_token == 2 * 61 * 10_000 * (512 + 64)
    assert sizes(config_of("gemma2")).kv_bytes_per_token == 2 * 13 * (10_000 + 4096) * 2 * 4 * 256
    assert sizes(config_of("qwen3_next")).kv_bytes_per_token == 2 * 12 * 10_000 * 2 * 2 * 256


@pytest.mark.parametrize("weights", [None, "fp8", "int4"])
def test_an_outline_of_a_model_that_we_run_has_its_sizes(weights):
    values = config_of("qwen3_moe", dtype="bfloat16")
    ours, outline = sizes(values, weights), sizes(values | {"model_type": "other"}, weights)
    for name in ("parameters", "active_parameters", "weight_bytes_per_token", "held_bytes", "working_bytes"):
        assert getattr(outline, name) == pytest.approx(getattr(ours, name), rel=0.01)


def test_a_variant_that_we_do_not_run_says_why_and_keeps_its_width():
    values = config_of("llama") | {"quantization_config": {"load_in_4bit": True}}
    assert "bitsandbytes" in of_config("M", Config(values)).obstacle
    assert sizes(values).weights == "int4"


def test_deepseek_v4_s_config_gives_its_shape():
    values = config_of("deepseek_v4") | {"quantization_config": {"quant_method": "fp8"}}
    assert sizes(values).weights == "fp8"
    assert of_config("M", Config(values | {"expert_dtype": "fp4"})).model == NAMED["deepseek-v4-flash"].model


@pytest.mark.parametrize(
    ("head_dim", "experts"), [*((size, 128) for size in (16, 32, 80, 96, 128, 256)), (128, 512), (128, 640)]
)
def test_the_models_that_are_marked_are_those_that_the_kernel_refuses(head_dim, experts):
    spec = SHAPES["qwen3-coder-30b-a3b"]
    spec = spec.with_attention(head_dim=head_dim).with_experts(count=experts)
    try:
        runs = bool(Plan(spec, Gpu("H100", (9, 0), 132, 227 << 10, 0)))
    except BackendError:
        runs = False
    assert (of_spec("M", spec).obstacle is None) == runs


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("jamba", {}, "can't size this model.*mamba"),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "a causal language model"),
        ("bart", {}, "only decoders"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("mixtral", {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "only 4 and 8 bits"),
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"vocab_size": "many"}, "vocab_size is 'many'"),
        ("llama", {"num_hidden_layers": 2**30}, "at most 256"),
        ("llama", {"head_dim": 2**30}, "head_dim"),
        ("gpt2", {"n_layer": 2**30}, "at most 256"),
    ],
)
def test_what_can_t_be_sized_is_explained(family, changes, named):
    with pytest.raises(ModelError, match=named):
        sizes(config_of(family) | changes)


def test_a_strange_activation_never_loses_the_gate():
    assert sizes(config_of("llama", hidden_act="gelu")).parameters == sizes(config_of("llama")).parameters
    with pytest.raises(ModelError, match="hidden_act"):
        sizes(config_of("mixtral", hidden_act="SiLU."))
