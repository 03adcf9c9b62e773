import pytest

from monokernel.checkpoint import Checkpoint
from monokernel.hub import Source
from monokernel.shapes import SHAPES

PARAMETERS = {
    "llama-3.2-1b": 1_235_814_400,
    "qwen2.5-coder-0.5b": 494_032_768,
    "qwen2.5-coder-1.5b": 1_543_714_304,
    "qwen2.5-coder-7b": 7_615_616_512,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "smollm2-135m": 134_515_008,
    "smollm2-1.7b": 1_711_376_384,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_has_its_model_s_parameter_count(name):
    spec = SHAPES[name]
    vectors = 2 * spec.hidden + spec.qkv_bias * spec.qkv_dim + spec.qk_norm * 2 * spec.head_dim
    embedding = 0 if spec.tied else spec.vocab * spec.hidden
    assert spec.parameters_per_token + spec.layers * vectors + spec.hidden + embedding == PARAMETERS[name]
    assert spec.dtype == "bfloat16"


@pytest.mark.real_model
def test_the_smollm2_shape_is_the_real_model_s(real_model):
    assert SHAPES["smollm2-135m"] == Checkpoint(Source(real_model)).spec
