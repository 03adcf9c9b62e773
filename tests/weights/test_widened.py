"""Published checkpoints that the kernel has no format for."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from monokernel import Engine, ModelError, Request
from monokernel.model.config import Config
from monokernel.model.families import read_spec
from tests.support.checkpoints import all_tensors, load_weights, save_checkpoint
from tests.support.families import save_case, spec_of
from tests.weights.writers import AWQ, BLOCKS, GPTQ, W4, WIDENED, WRITERS, compressed, publish


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A dense layer, and then a routed one."""
    sizes = {"attention_bias": True, "mlp_only_layers": [0], "num_experts": 8, "moe_intermediate_size": 32}
    return save_checkpoint(tmp_path_factory.mktemp("base"), "qwen3_moe", dtype=torch.float16, **sizes)


def assert_widened_to(folder, plain, device="cpu"):
    found = load_weights(folder)
    assert (found.spec.format, found.spec.dtype, bool(found.spec.widened_from)) == (None, "float16", True)
    both = (all_tensors(weights, torch.float16, device) for weights in (found, load_weights(plain)))
    assert_close(*both, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("writer", WIDENED)
def test_a_layout_gives_exactly_the_weights_that_it_means(base, tmp_path, writer, device):
    assert_widened_to(*publish(base, tmp_path, WIDENED[writer]), device)


@pytest.mark.parametrize(
    ("writer", "modules"),
    [
        ("awq", r"experts.*_proj\.weight"),
        ("gptq", r"(?<!k)_proj\.weight"),
        ("fp8 blocks", r"layers\.1.*_proj\.weight"),
        ("compressed int4", r"(_proj|lm_head)\.weight"),
        ("awq", r"(_proj|mlp\.gate)\.weight"),
    ],
)
def test_any_modules_may_be_quantised_whatever_the_config_lists(base, tmp_path, writer, modules):
    assert_widened_to(*publish(base, tmp_path, WRITERS[writer], modules))


@pytest.mark.parametrize(
    "settings",
    [
        AWQ | {"group_size": 32},
        AWQ | {"modules_to_not_convert": ["visual", "k_proj"]},
        AWQ | {"modules_to_not_convert": ["mlp.gate", "experts"]},
        GPTQ | {"lm_head": True},
        GPTQ | {"dynamic": {"-:.*down_proj": {}}},
        GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]},
        BLOCKS | {"ignored_layers": ["model.layers.1.mlp.experts.3.down_proj"]},
        compressed(**W4) | {"ignore": []},
        compressed(**W4) | {"ignore": ["lm_head", "re:.*self_attn.*"]},
        {"quant_algo": "FP8", "ignore": ["model.layers.1*"]},
    ],
)
def test_the_config_alone_tells_the_memory_that_it_will_take(base, settings):
    plain = Config.read(base / "config.json")
    spec = read_spec(Config({**plain.values, "quantization_config": settings}))
    assert spec.widened_from
    assert spec.weight_bytes == read_spec(plain).weight_bytes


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
    ("left_out", "widened"), [("linear_attn", True), ("shared_expert", True), ("in_proj_a", False), ("mlp.gate", False)]
)
def test_a_hybrids_config_tells_whether_it_is_widened(left_out, widened):
    spec = spec_of("qwen3_5_moe", quantization_config=BLOCKS | {"modules_to_not_convert": [left_out]})
    assert bool(spec.widened_from) == widened


def test_it_answers_as_its_plain_twin_and_says_what_it_is(base, tmp_path):
    folder, plain = publish(base, tmp_path, WIDENED["modelopt nvfp4"])
    request = Request("Hello", max_tokens=8, temperature=0)
    with Engine.load(folder, backend="pytorch") as engine, Engine.load(plain, backend="pytorch") as twin:
        assert engine.info.weights == f"{twin.info.weights} from NVFP4"
        assert "NVFP4 weights as they are stored, so they are widened" in engine.info.note
        assert engine.generate(request).token_ids == twin.generate(request).token_ids


def test_a_checkpoint_with_nothing_quantised_belies_its_config(base, tmp_path):
    with pytest.raises(ModelError, match=r"q_proj\.weight is unquantised, but config\.json says AWQ"):
        load_weights(publish(base, tmp_path, WIDENED["awq 32"], "nothing")[0])


@pytest.mark.parametrize(
    ("edit", "named"),
    [(lambda old: old[:, :1], r"up_proj\.weight_scale is F8_E4M3"), (lambda old: old.fill_(torch.nan), "not a number")],
)
def test_scales_that_belie_the_config_are_refused(base, tmp_path, edit, named):
    folder, _ = publish(base, tmp_path, WIDENED["modelopt nvfp4"])
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight_scale"
    save_file(tensors | {name: edit(tensors[name].clone()).contiguous()}, tmp_path / "edited")
    (tmp_path / "edited").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=named):
        Engine.load(folder, backend="pytorch")
