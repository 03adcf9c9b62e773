"""What `monokernel quantise` makes, in the kernel."""

import pytest
import torch

from monokernel import Engine, Request
from monokernel.cli import main
from monokernel.learn import int4 as run
from monokernel.learn.graph import Graphed
from monokernel.quantise.gptq import Gptq
from monokernel.quantise.on_text import quantise_on_text
from monokernel.weights.int4_store import StoredInt4, mixed_spec
from tests.support.checkpoints import load_weights, save_checkpoint

from .rig import PLAIN, TOLERANCE, Rig, random_tokens

SIZES = {
    "int4": {"hidden_size": 128, "intermediate_size": 224, "head_dim": 32},
    "q4_k": {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64},  # Two ranks cut inside its blocks.
}


@pytest.mark.parametrize("base", SIZES)
@pytest.mark.parametrize(("dtype", "ranks"), [("bfloat16", 1), ("float16", 2)])
def test_a_stored_mix_matches_the_reference(make_runtime, tmp_path, dtype, ranks, base):
    weights = load_weights(save_checkpoint(tmp_path / "model", dtype=getattr(torch, dtype), **SIZES[base]))
    mix = mixed_spec(weights.spec, base, {(0, "qkv"), (1, "qkv"), (0, "out"), (1, "gate_up"), (1, "down")})
    quantise_on_text(weights, mix, [torch.arange(200)], getattr(torch, dtype), lambda *_: None).save(tmp_path / "kept")
    rig = Rig(StoredInt4(weights, tmp_path / "kept"), make_runtime(sms=4), ranks=ranks)
    assert rig.worst_error(random_tokens(mix, 9), prefilled=6) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "formats"), [(300, ("q5_0", "fp8")), (256, ("q5_0", "q4_k", "q5_k", "fp8"))])
def test_error_feedback_gives_the_same_codes_from_a_graph(columns, formats):
    """300 columns end in a padded block, which the K types can't have."""
    torch.manual_seed(0)
    graphed, mixing = Gptq(Graphed), torch.randn(columns, 40, device="cuda")
    hessian = mixing @ mixing.T + torch.eye(columns, device="cuda")
    for rows, format in ((32, "int4"), (48, "int4"), *((32, each) for each in formats)):
        matrix = torch.randn(rows, columns, device="cuda").bfloat16()
        assert torch.equal(*(each.quantise(matrix, hessian, format).codes for each in (graphed, Gptq())))


@pytest.mark.gpu
@pytest.mark.parametrize(("base", "five"), [("int4", "q5_0"), ("q4_k", "q5_k")])
def test_a_model_is_quantised_on_the_gpu_and_then_served_by_the_kernel(tmp_path, monkeypatch, base, five):
    monkeypatch.setenv("MONOKERNEL_INT4", str(tmp_path / "store"))
    monkeypatch.setattr(run, "TOKENS", {"cuda": 512})
    monkeypatch.setattr(run, "_LENGTH", 64)
    folder = save_checkpoint(tmp_path / "model", **SIZES[base])
    assert main(["quantise", "--model", str(folder)]) == 0
    with Engine.load(folder, weights="int4", backend="monokernel", context=64, **PLAIN) as engine:
        assert f"have 5 bits ({five})" in engine.info.note
        assert len(engine.generate(Request("Hi", max_tokens=3, ignore_eos=True)).token_ids) == 3
