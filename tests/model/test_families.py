import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from monokernel import ModelError
from monokernel.model.config import Config
from monokernel.model.families import read_spec
from monokernel.reference.model import Model, cache_shape
from tests.support.checkpoints import (
    MXFP4,
    TINY,
    edit_json,
    load_weights,
    reference_logits,
    reference_margins,
    save_checkpoint,
    store_as_mxfp4,
)
from tests.support.families import CASES, save_case

CPU = torch.device("cpu")
IDS = torch.randint(320, (310,), generator=torch.Generator().manual_seed(0))
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SHORT = {"original_max_position_embeddings": 256}


def logits(folder):
    """In three pieces, the last a single token, so that every path through the cache is taken."""
    weights = load_weights(folder)
    model, cache = Model(weights, CPU, torch.float32, len(IDS)), torch.zeros(cache_shape(weights.spec, len(IDS)))
    spans = [(0, 200), (200, 309), (309, 310)]
    pieces = [model.forward(IDS[start:end], cache, start, length=len(IDS)) for start, end in spans]
    return model.logits(torch.cat(pieces))


def assert_matches_transformers(folder):
    # Both sides are FP32; only the order of sums differs. Logits have a deviation of about 1.
    assert_close(logits(folder), reference_logits(folder, IDS.tolist()), atol=2e-4, rtol=0)


def spec_of(family="llama", without=(), **changes):
    values = {**TINY, "model_type": family, **changes}
    return read_spec(Config({key: value for key, value in values.items() if key not in without}))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_parameters": LLAMA3 | SHORT}),
        ("mistral", {"sliding_window": 37, "head_dim": 24}),
        ("mistral", {"sliding_window": None}),
        ("ministral", {"sliding_window": 37, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"hidden_size": 84, "num_attention_heads": 7, "num_key_value_heads": 1, "sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
        ("qwen2", {"rope_parameters": YARN | SHORT}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}),
    ],
)
def test_logits_match_transformers(tmp_path, family, config):
    assert_matches_transformers(save_checkpoint(tmp_path, family, **config))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {"head_dim": 32}),
        ("qwen3_moe", {"fused": True, "moe_intermediate_size": 32, "norm_topk_prob": False, "shard_size": "100KB"}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_moe", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 20}),
        ("gpt_oss", {}),
        # Square matrices, as in the real models, don't show by their shape which way round they are.
        ("gpt_oss", {"intermediate_size": 64, "num_hidden_layers": 3, "swiglu_limit": 7.0, "attention_bias": False}),
        ("mxfp4", {"intermediate_size": 96}),
    ],
)
def test_routed_logits_match_transformers(tmp_path, family, config):
    if family == "mxfp4":
        folder = store_as_mxfp4(save_checkpoint(tmp_path, "gpt_oss", **config))
    else:
        folder = save_checkpoint(tmp_path, family, **config)
    # Scores differ by about 1e-6, so no expert is chosen by rounding, and every position must agree.
    assert reference_margins(folder, IDS.tolist()).min() > 1e-5, "a near-tie: save it with another seed"
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {}) for case in CASES),
        ("gemma3", {"wrapper": "gemma3", "final_logit_softcapping": None}),
        ("gemma4", {"wrapper": "gemma4", "pad_token_id": 0, "global_head_dim": 512, "num_global_key_value_heads": 2}),
        ("ministral3", {"wrapper": "mistral3"}),
        ("qwen3_5", {"wrapper": "qwen3_5", "tie_word_embeddings": True}),
        ("qwen3_5_moe", {"wrapper": "qwen3_5_moe", "fused": True}),
        ("glm4_moe_lite", {"rope_interleave": False, "kv_lora_rank": 288}),
    ],
)
def test_the_later_families_logits_match_transformers(tmp_path, case, options):
    assert_matches_transformers(save_case(tmp_path, case, **options))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_routed_family_s_absent_settings_are_transformers(family):
    given = {"model_type": family, "hidden_size": 512, "num_attention_heads": 16}
    given |= {key: TINY[key] for key in ("intermediate_size", "num_hidden_layers", "vocab_size")}
    assert read_spec(Config(given)) == read_spec(Config(transformers.AutoConfig.for_model(**given).to_dict()))


def test_either_name_counts_the_experts_and_a_model_may_have_no_routed_layer():
    assert spec_of("qwen3_moe", num_experts=9) == spec_of("qwen3_moe", num_local_experts=9) != spec_of("qwen3_moe")
    assert spec_of("qwen3_moe", mlp_only_layers=[1], decoder_sparse_step=2).experts is None


def test_rope_base_is_found_in_the_old_and_the_new_layout(tmp_path):
    folder = save_checkpoint(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 250_000.0})
    assert_matches_transformers(folder)
    new = logits(folder)[300]
    edit_json(folder / "config.json", remove=["rope_parameters"], rope_theta=250_000, rope_scaling=None)
    assert torch.equal(logits(folder)[300], new)
    edit_json(folder / "config.json", remove=["rope_theta"])
    assert not torch.allclose(logits(folder)[300], new, atol=1e-2)


@pytest.mark.parametrize(
    "rope",
    [
        {"type": "linear", "factor": 2.5},
        LLAMA3 | {"original_max_position_embeddings": 8192},
        YARN | {"original_max_position_embeddings": 32_768},
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "rope_theta": 1e4},
    ],
)
def test_frequencies_match_transformers_at_a_real_size(rope):
    values = {"head_dim": 128, "rope_theta": 1e6, "max_position_embeddings": 131_072}
    config = transformers.LlamaConfig(**values, rope_scaling=dict(rope))
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope.get("rope_type", "linear")](config, CPU)
    ours = spec_of(**values, rope_scaling=rope).attention.rope
    assert_close(torch.tensor(ours.frequencies), frequencies, rtol=3e-7, atol=0)  # Two steps of FP32.
    assert ours.scale == pytest.approx(scale)


def test_rope_scaling_replaces_rope_parameters_entirely():
    both = spec_of(rope_scaling={"type": "linear", "factor": 2}, rope_parameters={"rope_theta": 500})
    assert both.attention.rope == spec_of(rope_parameters={"rope_type": "linear", "factor": 2}).attention.rope


def test_yarn_stretches_the_context():
    assert spec_of(rope_scaling=YARN | {"original_max_position_embeddings": 1024}).max_positions == 4096


def test_absent_settings_take_the_family_s_own_defaults():
    def absent(family):
        return spec_of(family, without=["num_key_value_heads"], num_attention_heads=64, hidden_size=256)

    assert [absent(family).attention.kv_heads for family in ("llama", "mistral", "qwen2", "qwen3")] == [64, 8, 32, 32]
    assert (absent("qwen2").attention.head_dim, absent("qwen3").attention.head_dim) == (4, 128)
    assert (absent("mistral").windows, absent("qwen2").windows) == ((4096, 4096), (0, 0))
    assert not absent("llama").tied


def test_layer_types_outrank_max_window_layers():
    types = ["sliding_attention", "full_attention"]
    spec = spec_of("qwen3", use_sliding_window=True, sliding_window=8, max_window_layers=1, layer_types=types)
    assert spec.windows == (8, 0)


def test_dtype_outranks_torch_dtype():
    assert spec_of(dtype="float16", torch_dtype="bfloat16").dtype == "float16"
    assert spec_of(torch_dtype="bfloat16").dtype == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba.*gemma3, .*llama, .*qwen3"),
        ({"model_type": None}, "model_type is missing"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "differ by layer type"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is .hqq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"head_dim": 15}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"dtype": "int8"}, "int8"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, r"num_experts_per_tok.*at most num_experts \(4\)"),
        ({"model_type": "qwen3_moe", "num_experts": 16, "num_local_experts": 32}, "the same as num_local_experts"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "0"}, "mlp_only_layers"),
        ({"model_type": "qwen3_moe", "quantization_config": MXFP4}, "mxfp4 is read only for gpt_oss"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "awq"}}, "awq.*mxfp4 for gpt_oss"),
        ({"model_type": "gpt_oss", "quantization_config": MXFP4, "intermediate_size": 48}, "multiple of 32"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1}, "swiglu_alpha"),
        ({"model_type": "gpt_oss", "swiglu_limit": -7}, "swiglu_limit"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(changes, named):
    with pytest.raises(ModelError, match=named):
        spec_of(**changes)
