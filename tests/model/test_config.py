"""Configs that are huge or absurd get a quick, short refusal from the engine and the calculator alike."""

import json
import os
import sys

import pytest

from monokernel import ModelError
from monokernel.estimate.subjects import of_config
from monokernel.files import MIB
from monokernel.model.config import LARGEST, MOST_NESTING, Config
from monokernel.model.families import read_spec
from monokernel.model.module_patterns import matches
from tests.support.checkpoints import TINY

YARN = {"rope_type": "yarn", "factor": 4}
FP8 = {"quant_method": "fp8"}


@pytest.fixture
def config(tmp_path):
    def read(**changes):
        (path := tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "llama"} | changes))
        return Config.read(path)

    return read


@pytest.mark.parametrize(
    ("name", "limit"), [("config.json", 16), ("tokenizer.json", 128), ("model.safetensors.index.json", 128)]
)
def test_a_huge_file_is_refused(tmp_path, name, limit):
    (path := tmp_path / name).touch()
    os.truncate(path, 2048 * MIB)
    with pytest.raises(ModelError, match=f"{name} is larger than the limit of {limit} MiB"):
        Config.read(path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_theta": 10**400}, "rope_theta"),
        ({"rope_theta": 1 + 2**-52, "rope_scaling": YARN}, "rope_theta"),
        ({"rope_scaling": YARN | {"factor": 1e308}}, "factor"),
        ({"rope_scaling": YARN | {"beta_fast": 1e308}}, "beta_fast"),
        ({"rope_scaling": YARN | {"attention_factor": 1e20}}, "attention_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-20}}, "factor"),
        ({"rope_scaling": {"type": "x" * 10_000}}, "RoPE kind"),
        ({"rms_norm_eps": 1e-320}, "rms_norm_eps"),
        ({"num_hidden_layers": 300_000_000}, "num_hidden_layers"),
        ({"head_dim": 2**31 - 2}, "head_dim"),
        ({"hidden_size": 1 << 17, "num_attention_heads": 2}, "head_dim"),
        ({"model_type": "gpt_oss", "swiglu_limit": 10**400}, "swiglu_limit"),
        ({"quantization_config": FP8 | {"weight_block_size": [10**400, 128]}}, "weight_block_size"),
        ({"quantization_config": {"quant_method": "awq", "version": "\x1b[2J"}}, "version"),
        ({"quantization_config": {"quant_method": "awq", "version": "v" * 10_000}}, "version"),
        *(({"model_type": "qwen3_moe", key: most + 1}, f"{key} .*at most {most:,}") for key, most in LARGEST.items()),
    ],
)
def test_an_absurd_value_is_refused_by_name(config, changes, named):
    with pytest.raises(ModelError, match=named) as caught:
        read_spec(config(**changes))
    assert len(str(caught.value)) < 400
    assert str(caught.value).isprintable()


def test_yarn_cant_stretch_positions_past_32_bits(config):
    spec = read_spec(config(max_position_embeddings=1 << 30, rope_scaling=YARN))
    assert spec.max_positions == 2**31 - 1


def test_a_lone_surrogate_reads_as_the_replacement_character(config):
    read = config(model_type="a\ud800", extra={"\udc00": ["\U0001f98a"]})
    assert read.get("extra") == {"\ufffd": ["\U0001f98a"]}
    assert "the a\ufffd family" in of_config("pasted", read).obstacle


def test_nesting_is_bounded(config):
    def nested(levels):
        return json.loads("[" * levels + "]" * levels)

    assert config(extra=nested(MOST_NESTING - 1)).get("extra")
    with pytest.raises(ModelError, match="nested more than 64"):
        config(extra=nested(MOST_NESTING))


def calls_in(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_the_work_on_exemptions_grows_with_layers_plus_patterns(config):
    def calls(scale):
        ignore = [f"model.layers.*.other_{index}" for index in range(32 * scale)]
        read = config(num_hidden_layers=8 * scale, quantization_config=FP8 | {"ignore": ignore})
        return calls_in(lambda: read_spec(read))

    assert calls(8) < 10 * calls(1)


MODULES = ["model.layers.10.self_attn.q_proj", "model.layers.10.mlp.experts.0.up_proj"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("q_proj", MODULES[0]),
        ("model.layers.*.self_attn", MODULES[0]),
        ("re:.*(k|q)_proj$", MODULES[0]),
        ("layers.10.mlp.experts.57", "model.layers.10.mlp.experts.57.up_proj"),
        (r"re:.*experts\.57\.up", "model.layers.10.mlp.experts.57.up_proj"),
        *((pattern, None) for pattern in ("proj", "layers.1", "mlp.gate", "", "re:(", "re:a{99999999999}")),
        # Each of these would take years.
        *((f"re:{pattern}X", None) for pattern in ("(.*)*", "(.|.|.)" * 27, "(?x)(.*) *", "(.*)(?#)*")),
    ],
)
def test_what_a_pattern_matches(pattern, found):
    assert next((named for _, named in matches([pattern], MODULES)), None) == found
