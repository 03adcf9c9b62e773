"""Configs of every kind, against the models that transformers builds from them."""

import json

import pytest
import torch
import transformers

from monokernel import BackendError, ModelError
from monokernel.backends.cuda.plan import Plan
from monokernel.backends.cuda.probe import Gpu
from monokernel.estimate.calculator import Calculator
from monokernel.estimate.measurements import read_rows
from monokernel.estimate.sizes import sizes_of
from monokernel.estimate.subjects import NAMED, of_config, of_spec
from monokernel.gpus import find_card
from monokernel.model.config import Config
from monokernel.model.families import FAMILIES, read_spec
from monokernel.model.presets import SHAPES


def config_of(family, **changes):
    return json.loads(transformers.AutoConfig.for_model(family, **changes).to_json_string(use_diff=False))


def sizes(values, weights=None, context=10_000):
    return sizes_of(of_config("M", Config(values)).model, weights, context)


def counted(family, **changes):
    """transformers' parameters for the text alone, and those of them that a token reads."""
    config = transformers.AutoConfig.for_model(family, **changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    text = model.config
    active = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    unread = sum(each[active:].numel() for name, each in model.named_parameters() if ".experts." in name)
    embedding = model.get_input_embeddings().weight
    unread += embedding.numel() * (embedding is not model.get_output_embeddings().weight)
    return model.num_parameters(), model.num_parameters() - unread


NO_EXTRAS = {"hidden_size_per_layer_input": 0}
GEMMA4_31B = NO_EXTRAS | {"hidden_size": 5376, "intermediate_size": 21_504, "num_hidden_layers": 60}
GEMMA4_31B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
GEMMA4_31B |= {"attention_k_eq_v": True, "sliding_window": 1024}
GEMMA4_26B = GEMMA4_31B | {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30}
GEMMA4_26B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
GEMMA4_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"laneformer"}))  # transformers lacks it.
def test_every_family_of_ours_has_transformers_counts(family):
    changes = {"num_hidden_layers": 6} | {"gemma4_text": NO_EXTRAS, "ministral": {"head_dim": 128}}.get(family, {})
    subject = of_config("M", Config(values := config_of(family, **changes)))
    assert (subject.model, subject.assumption) == (read_spec(Config(values)), None)
    found = sizes(values)
    assert (found.parameters, found.active_parameters) == pytest.approx(counted(family, **changes), rel=0.002)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen2_moe", "gemma2", "gpt2", "bitnet", "ernie4_5_moe", "deepseek_v32", "glm4_moe", "olmo2"]
)
def test_a_family_that_we_do_not_run_is_marked_and_sized_within_two_percent(family):
    values = config_of(family, num_hidden_layers=4)
    assert f"does not run the {family} family" in of_config("M", Config(values)).obstacle
    found = sizes(values)
    assert (found.parameters, found.active_parameters) == pytest.approx(counted(family, num_hidden_layers=4), rel=0.02)


@pytest.mark.parametrize("family", ["mixtral", "starcoder2", "gemma2", "cohere2", "exaone4", "qwen2_moe"])
def test_without_layer_types_the_windows_are_those_of_transformers_cache(family):
    values = config_of(family, sliding_window=4096) | {"sliding_window": 4096, "layer_types": None}
    cache = transformers.DynamicCache(config=transformers.AutoConfig.for_model(family, sliding_window=4096))
    assert sizes(values).attended == tuple(getattr(layer, "sliding_window", 10_000) for layer in cache.layers)


GEMMA3_1B = {"model_type": "gemma3_text", "hidden_size": 1152, "num_hidden_layers": 26, "num_attention_heads": 4}
GEMMA3_1B |= {"num_key_value_heads": 1, "sliding_window": 512, "sliding_window_pattern": 6}


@pytest.mark.parametrize(
    ("values", "context", "name", "right"),
    [
        (GEMMA3_1B, 32_768, "kv_bytes_per_token", 146e6),
        (config_of("mixtral", sliding_window=4096), 32_768, "kv_bytes_per_token", 537e6),
        (config_of("qwen3_5"), 1, "parameters", 8.95e9),
        (config_of("gemma4_text", **GEMMA4_26B), 1, "active_parameters", 3.82e9),
        (config_of("gemma4_text", **GEMMA4_31B), 131_072, "kv_bytes_per_token", 11.6e9),
        (
            {
                "model_type": "gemma3",
                "text_config": {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34},
            },
            1,
            "parameters",
            3.88e9,
        ),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32_064}},
            1,
            "parameters",
            6.74e9,
        ),
    ],
    ids=["Gemma 3 1B", "Mixtral", "Qwen3.5-9B", "Gemma 4 26B", "Gemma 4 31B", "Gemma 3 4B", "LLaVA 1.5"],
)
def test_published_configs_that_are_easy_to_misread(values, context, name, right):
    assert getattr(sizes(values, context=context), name) == pytest.approx(right, rel=0.003)


@pytest.mark.parametrize("weights", [None, "fp8", "int4"])
def test_a_tied_head_counts_once_in_any_format(weights):
    assert sizes_of(SHAPES["qwen2.5-coder-1.5b"], weights, 1).parameters == pytest.approx(1.54e9, rel=0.003)


@pytest.mark.parametrize(
    "change", [{"quantization_config": {"load_in_8bit": True}}, {"rope_scaling": {"type": "dynamic"}}], ids=str
)
def test_a_variant_that_the_loader_refuses_is_still_sized_by_its_familys_reader(change):
    values = config_of("qwen3_5_text")
    assert "does not run it" in of_config("M", Config(values | change)).obstacle
    assert sizes(values | change).parameters == sizes(values).parameters


def test_a_quantised_release_can_be_pictured_in_another_format_with_a_note():
    plain = config_of("deepseek_v3", dtype="bfloat16")
    quantised = plain | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert sizes(quantised, "int4") == sizes(plain, "int4")
    found = Calculator(read_rows()).estimate(of_config("M", Config(quantised)), find_card("h100"), weights="int4")
    assert "load its 16-bit release" in found.notes[-1]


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
        ("jetmoe", {}, "can't be sized"),
        ("gemma4_text", {}, "hidden_size_per_layer_input"),
        ("mixtral", {"attn_output_gate": True}, "attn_output_gate"),
        ("mixtral", {"sliding_window": 9, "use_sliding_window": True}, "which layers have the window"),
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
    assert sizes(config_of("mixtral") | {"hidden_act": None}) == sizes(config_of("mixtral"))
    with pytest.raises(ModelError, match="hidden_act"):
        sizes(config_of("mixtral", hidden_act="SiLU."))
