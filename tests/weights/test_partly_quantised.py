"""Published checkpoints in narrow groups, and those of which only some matrices are quantised."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from monokernel import Engine, ModelError, Request
from monokernel.model.config import Config
from monokernel.model.families import read_spec
from monokernel.model.precision import format_name
from monokernel.quantise.at_load import quantise
from tests.support.checkpoints import all_tensors, load_weights, save_checkpoint
from tests.support.families import save_case, spec_of
from tests.weights.writers import BLOCKS, NARROW, WRITERS, publish


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A dense layer, and then a routed one."""
    sizes = {"attention_bias": True, "mlp_only_layers": [0], "num_experts": 8, "moe_intermediate_size": 32}
    sizes |= {"intermediate_size": 256, "head_dim": 32}
    return save_checkpoint(tmp_path_factory.mktemp("base"), "qwen3_moe", **sizes)


def assert_same_weights(folder, plain, device="cpu"):
    """Returns the spec."""
    found = load_weights(folder)
    both = (all_tensors(weights, torch.bfloat16, device) for weights in (found, load_weights(plain)))
    assert_close(*both, rtol=0, atol=0)
    return found.spec


def formats(spec, layer, *matrices):
    return [format for name in matrices for _, format in spec.bands(spec.layers[layer], name)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("writer", NARROW)
def test_a_layout_gives_exactly_the_weights_that_it_means(base, tmp_path, writer, device):
    spec = assert_same_weights(*publish(base, tmp_path, NARROW[writer]), device)
    held = formats(spec, 0, "gate_up", "down") + formats(spec, 1, "experts.down")
    if "nvfp4" in writer:  # Their widths are 64, 256 and 32.
        assert held == ["nvfp4_short", "nvfp4", None]
        assert spec.partly_widened == "8 of the matrices (8 in NVFP4), with 16,384 weights"
    else:
        assert (held, spec.widened_from) == (([None] * 3, "FP8") if "fp8" in writer else (["int4_g32"] * 3, None))


@pytest.mark.parametrize(
    ("writer", "modules", "held", "widened"),
    [
        ("awq", r"experts.*_proj\.weight", [None, None, "int4", None], 0),
        ("gptq", r"(?<!k)_proj\.weight", ["int4", None, "int4", "int4", "int4", None], 0),
        ("fp8 blocks", r"layers\.1.*_proj\.weight", [None, None, "fp8", None], 0),
        ("compressed int4", r"(_proj|lm_head)\.weight", ["int4"] * 4, 0),
        ("awq", r"(_proj|mlp\.gate)\.weight", ["int4", "int4", "int4", None], 1),
        ("awq", r"(?<!\.3\.up)(?<!mlp\.up)_proj\.weight", ["int4", None, None, None], 16),
    ],
)
def test_any_modules_may_be_quantised_whatever_the_config_lists(base, tmp_path, writer, modules, held, widened):
    spec = assert_same_weights(*publish(base, tmp_path, WRITERS[writer], modules))
    assert [*formats(spec, 0, "qkv", "gate_up"), *formats(spec, 1, "experts.gate_up"), spec.head_format] == held
    assert int((spec.partly_widened or "0").split()[0]) == widened


@pytest.mark.parametrize(
    ("writer", "settings", "modules"),
    [
        ("awq 32", {}, "_proj"),
        ("modelopt nvfp4", {"ignore": ["lm_head", "model.layers.1*"]}, r"layers\.0.*_proj"),
        ("awq", {"modules_to_not_convert": ["visual", "k_proj"]}, "(?<!k)_proj"),
        ("awq", {"modules_to_not_convert": ["mlp.gate", "experts"]}, r"(attn|mlp)\.\w+_proj"),
        ("gptq", {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "q_proj"),
        ("fp8 blocks", {"ignored_layers": ["model.layers.1.mlp.experts.3.down_proj"]}, r"(?<!\.3\.down)_proj"),
        ("compressed int4", {"ignore": ["lm_head", "re:.*self_attn.*"]}, "mlp.*_proj"),
    ],
)
def test_the_config_alone_tells_the_memory_that_it_will_take(base, tmp_path, writer, settings, modules):
    own = (WRITERS | NARROW)[writer]
    folder, _ = publish(base, tmp_path, replace(own, config=own.config | settings), rf"{modules}\.weight")
    told, plain = (read_spec(Config.read(each / "config.json")).weight_bytes for each in (folder, base))
    assert told == load_weights(folder).spec.weight_bytes < plain


def test_weights_quantises_only_what_was_left_in_16_bits(base, tmp_path):
    """Whole classes of it: the experts here, and the head."""
    stored = load_weights(publish(base, tmp_path, NARROW["awq 32"], r"(attn|mlp)\.\w+(?<!k)_proj\.weight")[0])
    weights = quantise(stored, "int4")
    assert (format_name(weights.spec), weights.spec.head_format) == ("int4_g32+int4", "fp8")
    assert formats(weights.spec, 1, "qkv") == ["int4_g32", None, "int4_g32"]
    assert_close(all_tensors(weights)[1], all_tensors(stored)[1], rtol=0, atol=0)
    assert weights.quantised_expert(1, 0, torch.device("cpu"), torch.bfloat16)["down"].format == "int4"


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_next"])
def test_a_delta_nets_plain_gates_do_not_widen_an_fp8_model(tmp_path, case):
    base, modules = save_case(tmp_path / "base", case), r"layers.*_proj(_qkvz?|_z)?\.weight"
    folder, plain = publish(base, tmp_path, WRITERS["fp8 blocks"], modules)
    found, expected = (all_tensors(load_weights(each))[1][0]["qkv"] for each in (folder, plain))
    assert_close(found[:-12], expected[:-12], rtol=0, atol=0)
    assert (found[-12:] - expected[-12:]).norm() < 0.03 * expected[-12:].norm()
    with Engine.load(folder, backend="pytorch", context=64) as engine:
        assert engine.info.weights == "fp8"
        assert "gates" in engine.info.note


@pytest.mark.parametrize(
    ("left_out", "held"),
    [
        ("linear_attn", [None, "fp8"]),
        ("shared_expert", ["fp8", None]),
        ("in_proj_a", ["fp8"] * 2),
        ("mlp.gate", ["fp8"] * 2),
    ],
)
def test_a_hybrids_config_tells_what_is_left_out(left_out, held):
    spec = spec_of("qwen3_5_moe", quantization_config=BLOCKS | {"modules_to_not_convert": [left_out]})
    assert formats(spec, 0, "qkv", "down") == held


@pytest.mark.parametrize(
    ("writer", "name", "note"),
    [("modelopt nvfp4", "nvfp4", "8 in NVFP4"), ("fp8 narrow blocks", "bfloat16 from FP8", "so they are widened")],
)
def test_it_answers_as_its_plain_twin_and_says_what_it_is(base, tmp_path, writer, name, note):
    folder, plain = publish(base, tmp_path, NARROW[writer])
    request = Request("Hello", max_tokens=8, temperature=0)
    with Engine.load(folder, backend="pytorch") as engine, Engine.load(plain, backend="pytorch") as twin:
        assert engine.info.weights == name
        assert note in engine.info.note
        assert engine.generate(request).token_ids == twin.generate(request).token_ids


def test_a_checkpoint_with_nothing_quantised_belies_its_config(base, tmp_path):
    with pytest.raises(ModelError, match=r"q_proj\.weight is unquantised, but config\.json says AWQ"):
        load_weights(publish(base, tmp_path, NARROW["awq 32"], "nothing")[0])


@pytest.mark.parametrize(
    ("edit", "named"),
    [(lambda old: old[:, :1], r"up_proj\.weight_scale is F8_E4M3"), (lambda old: old.fill_(torch.nan), "not a number")],
)
def test_scales_that_belie_the_config_are_refused(base, tmp_path, edit, named):
    folder, _ = publish(base, tmp_path, NARROW["modelopt nvfp4"])
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight_scale"
    save_file(tensors | {name: edit(tensors[name].clone()).contiguous()}, tmp_path / "edited")
    (tmp_path / "edited").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=named):
        Engine.load(folder, backend="pytorch")
