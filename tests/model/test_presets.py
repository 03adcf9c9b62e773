from math import prod

import pytest

from monokernel.model.presets import SHAPES
from monokernel.weights.checkpoint import Checkpoint
from monokernel.weights.hub import Source

PARAMETERS = {
    "devstral-small-2": 23_572_403_200,
    "gemma-4-31b": 30_697_345_280,
    "glm-4.7-flash": 29_943_390_976,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "laneformer-2b": 2_320_069_632,
    "llama-3.3-70b": 70_553_706_496,
    "mistral-small-24b": 23_572_403_200,
    "qwen2.5-coder-32b": 32_763_876_352,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "llama-3.2-1b": 1_235_814_400,
    "qwen2.5-coder-0.5b": 494_032_768,
    "qwen2.5-coder-1.5b": 1_543_714_304,
    "qwen2.5-coder-7b": 7_615_616_512,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-coder-30b-a3b": 30_532_122_624,
    "smollm2-135m": 134_515_008,
    "smollm2-1.7b": 1_711_376_384,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_has_its_model_s_parameter_count(name):
    spec = SHAPES[name]
    buffers = ("choice_bias", "residual_scale")  # transformers does not count them.
    shapes = (shape for layer in spec.layers for key, shape in layer.vectors(spec.hidden).items() if key not in buffers)
    assert spec.parameters + sum(map(prod, shapes)) + spec.hidden == PARAMETERS[name]
    assert spec.dtype == "bfloat16"


@pytest.mark.real_model
def test_the_smollm2_shape_is_the_real_model_s(real_model):
    assert SHAPES["smollm2-135m"] == Checkpoint(Source(real_model)).spec
