"""Configs of the families beyond the plain decoders, read as transformers reads them."""

import json
from copy import deepcopy
from math import prod

import pytest
import torch
import transformers

from monokernel.errors import ModelError, UnsupportedError
from monokernel.model.config import Config
from monokernel.model.families import read_spec
from monokernel.model.features import Feature, features
from tests.support.families import CASES, config_of, spec_of


def theirs(values):
    return transformers.AutoConfig.for_model(**deepcopy(values))


def as_saved(values):
    return read_spec(Config(json.loads(theirs(values).to_json_string(use_diff=False))))


@pytest.mark.parametrize("case", CASES)
def test_a_config_reads_the_same_once_transformers_has_saved_it(case):
    assert spec_of(case) == as_saved(config_of(case))


@pytest.mark.parametrize("family", sorted({family for family, _ in CASES.values()}))
def test_absent_settings_are_transformers(family):
    given = {"model_type": family} | ({"hidden_size_per_layer_input": 0} if family == "gemma4_text" else {})
    assert read_spec(Config(given)) == as_saved(given)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_as_many_as_transformers_has(case):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs(config_of(case)))
    spec, stored = spec_of(case), model.state_dict()
    vectors = sum(prod(shape) for layer in spec.layers for shape in layer.vectors(spec.hidden).values())
    repeated = spec.tied * stored["lm_head.weight"].numel()
    assert spec.parameters + vectors + spec.hidden == sum(each.numel() for each in stored.values()) - repeated


@pytest.mark.parametrize(
    ("wrapper", "case"), [("gemma3", "gemma3"), ("mistral3", "ministral3"), ("qwen3_5_moe", "qwen3_5_moe")]
)
def test_a_wrapper_decides_the_dtype_and_the_tie(wrapper, case):
    whole = {"dtype": "float16", "tie_word_embeddings": True}
    wrapped = {"model_type": wrapper, "text_config": config_of(case, tie_word_embeddings=False), **whole}
    assert read_spec(Config(wrapped)) == spec_of(case, **whole)


def test_every_feature_has_a_case():
    assert {feature for case in CASES for feature in features(spec_of(case))} == set(Feature) - {Feature.LANES}


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "relu"),
        ("gemma4", "hidden_size_per_layer_input", 256),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4", "per_layer_config", {"2": {"intermediate_size": 64}}),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5", "per_layer_config", {"1": {"head_dim": 64}}),
        ("qwen3_5_moe", "mlp_only_layers", [0]),
        ("smollm3", "partial_rotary_factor", 0.5),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "attention_bias", True),
        ("glm4_moe_lite", "hidden_act", "gelu"),
    ],
)
def test_maths_that_we_lack_is_refused_by_name(case, key, value):
    with pytest.raises(UnsupportedError, match=key):
        spec_of(case, **{key: value})


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("smollm3", "no_rope_layers", [1]),
        ("phi3", "rope_scaling", {"type": "su", "short_factor": [1], "long_factor": [1]}),
        ("gemma4", "per_layer_config", {"3": {}}),
        ("gemma4", "rope_parameters", {}),
        ("qwen3_5", "linear_num_key_heads", 4),
        ("qwen3_5", "partial_rotary_factor", 0.1),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 5),
    ],
)
def test_a_damaged_setting_is_refused_by_name(case, key, value):
    with pytest.raises(ModelError, match=key) as caught:
        spec_of(case, **{key: value})
    assert not isinstance(caught.value, UnsupportedError)
