import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from monokernel import Engine, Request
from monokernel.errors import ModelError, RequestError
from monokernel.quantise.at_load import quantise
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.hub import Source
from monokernel.weights.quantised_checkpoint import open_checkpoint
from tests.kernel.emulator import EmulatorRuntime
from tests.kernel.rig import TOLERANCE, Rig, random_tokens
from tests.support.checkpoints import edit_json, load_weights, reference_logits, save_checkpoint
from tests.support.families import save_case
from tests.weights.writers import AWQ, BLOCKS, E4M3, FP4, GPTQ, W4, WRITERS, compressed, publish

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Has biases, a tied head, and sides that 64 and 128 don't divide."""
    sizes = {"hidden_size": 192, "intermediate_size": 288, "tie_word_embeddings": True}
    return save_checkpoint(tmp_path_factory.mktemp("base"), "qwen2", dtype=torch.float16, **sizes)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_layout_gives_exactly_the_weights_that_it_means(base, tmp_path, writer, device):
    folder, plain = publish(base, tmp_path, WRITERS[writer])
    weights, expected, device = open_checkpoint(Source(folder)), load_weights(plain), torch.device(device)
    assert (weights.spec.dtype, weights.spec.tied, weights.spec.head_format) == ("float16", True, None)
    for index in range(2):
        found = weights.layer(index, device, torch.float16)
        assert_close(vars(found), vars(expected.layer(index, device, torch.float16)), rtol=0, atol=0)


@pytest.mark.parametrize(("writer", "format"), [("awq", "int4"), ("compressed per channel", "fp8")])
def test_a_published_model_answers_as_its_plain_twin(base, tmp_path, writer, format):
    folder, plain = publish(base, tmp_path, WRITERS[writer])
    ids = list(range(3, 40))
    model = Model(open_checkpoint(Source(folder)), CPU, torch.float32, 64)
    found = model.logits(model.forward(torch.tensor(ids), torch.zeros(cache_shape(model.spec, 64)), 0))
    assert_close(found, reference_logits(plain, ids), rtol=1e-3, atol=1e-3)
    request = Request("Hello", max_tokens=8, temperature=0)
    with Engine.load(folder, backend="pytorch") as engine, Engine.load(plain, backend="pytorch") as expanded:
        assert engine.info.weights == format
        assert engine.generate(request).token_ids == expanded.generate(request).token_ids


@pytest.mark.parametrize(
    ("case", "writer"),
    [("phi3-longrope", "compressed int4"), ("qwen3_next", "fp8 blocks"), ("glm4_moe_lite", "fbgemm")],
)
def test_quantised_rows_are_rearranged_as_plain_ones_are(tmp_path, case, writer):
    folder, plain = publish(save_case(tmp_path / "base", case, dtype=torch.float16), tmp_path, WRITERS[writer])
    found, expected = (
        vars(load_weights(each).layer(1, torch.device("cpu"), torch.float16)) for each in (folder, plain)
    )
    assert load_weights(folder).spec.layer_format
    assert_close(found, expected, rtol=0, atol=0)


def test_the_kernels_source_runs_a_published_checkpoint(tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder, _ = publish(save_checkpoint(tmp_path / "base", dtype=torch.float16, **sizes), tmp_path, WRITERS["gptq"])
    rig = Rig(open_checkpoint(Source(folder)), EmulatorRuntime(sms=3))
    assert rig.worst_error(random_tokens(rig.spec, 6), prefilled=4) < TOLERANCE["float16"]


def test_asking_for_a_checkpoints_own_format_quantises_only_the_head(base, tmp_path):
    folder, _ = publish(base, tmp_path, WRITERS["gptq"])
    stored = open_checkpoint(Source(folder))
    both = quantise(stored, "int4")
    assert both.spec.head_format == "fp8"
    assert_close(vars(both.layer(0, CPU, torch.float16)), vars(stored.layer(0, CPU, torch.float16)), rtol=0, atol=0)
    (folder / "model.safetensors").unlink()
    with pytest.raises(RequestError, match="already int4"):
        Engine.load(folder, weights="fp8")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": ["awq"]}, "quant_method"),
        ("awq", "quantization_config"),
        (AWQ | {"group_size": 0}, "group size 0"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"zero_point": False}, "without zero points"),
        (AWQ | {"w_bit": 3}, "3-bit AWQ"),
        (AWQ | {"modules_to_not_convert": "k_proj"}, "a list of module names"),
        (GPTQ | {"bits": 8}, "8-bit GPTQ"),
        (GPTQ | {"desc_act": True}, "act-order"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "several formats"),
        (BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        (BLOCKS | {"weight_block_size": 128}, "two whole numbers"),
        (compressed("int-quantized", num_bits=8), "int-quantized"),
        (compressed("mxfp4-pack-quantized"), "mxfp4"),
        (compressed(**FP4 | {"group_size": 32}), "16 for NVFP4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (compressed(**W4 | {"num_bits": 8}), "int8 weights"),
        (compressed(**W4, actorder="group"), "act-order"),
        (compressed(**W4 | {"strategy": "tensor"}), "group or channel"),
        (compressed(**E4M3, strategy="token"), "token"),
        (compressed(**E4M3, strategy="tensor", symmetric=False), "FP8 with zero points"),
        (compressed(**W4) | {"config_groups": {"a": {}, "b": {}}}, "2 config_groups"),
        (compressed(**W4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed(**W4) | {"transform_config": {"config_groups": {}}}, "rotated"),
    ],
)
def test_other_variants_are_refused_by_name_from_the_config_alone(base, tmp_path, settings, named):
    shutil.copy(base / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ModelError, match=named):
        Engine.load(tmp_path)


def test_harmless_exceptions_are_let_through(base, tmp_path):
    folder, _ = publish(base, tmp_path, WRITERS["gptq"])
    skipped = ["lm_head", "mlp.gate", "model.layers.0.input_layernorm", "re:.*mlp.gate$", "re:(", "re:(.*)*x"]
    settings = GPTQ | {"desc_act": True, "static_groups": True, "modules_to_not_convert": skipped}
    edit_json(folder / "config.json", quantization_config=settings)
    assert open_checkpoint(Source(folder)).spec.layer_format == "int4"


@pytest.mark.parametrize(
    ("writer", "suffix", "edit", "named"),
    [
        ("fp8 blocks", "weight_scale_inv", None, f"lack {UP}.weight_scale"),
        ("fp8 blocks", "weight_scale_inv", lambda old: old.T, r"weight_scale_inv is F32 \[2, 3\].*\[3, 2\]"),
        ("fp8 blocks", "weight_scale_inv", lambda old: old * float("nan"), f"{UP} has a scale"),
        ("fp8 blocks", "weight_scale_inv", lambda old: old * 1e6, f"{UP} has a scale"),
        ("fbgemm", "weight", lambda old: old.half(), f"{UP}.weight is unquantised"),
        ("fbgemm", "weight", lambda old: old.float().to(torch.float8_e5m2), "F8_E5M2"),
        ("fbgemm", "weight", lambda old: (old.float() * float("nan")).to(old.dtype), "weight that is not a number"),
        ("awq", "qweight", lambda old: old.T, "qweight is I32"),
        ("gptq", "g_idx", lambda old: old.flip(0), "Act-order"),
        ("gptq", "bias", lambda old: old + 1, f"{UP}.bias"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(base, tmp_path, writer, suffix, edit, named):
    folder, _ = publish(base, tmp_path, WRITERS[writer])
    tensors = load_file(folder / "model.safetensors")
    old = tensors.pop(f"{UP}.{suffix}")
    save_file(tensors | ({f"{UP}.{suffix}": edit(old).contiguous()} if edit else {}), tmp_path / "edited")
    (tmp_path / "edited").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=named):
        Engine.load(folder, backend="pytorch")
