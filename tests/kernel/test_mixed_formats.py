"""ggml's types, 4 bits in groups of 32 and NVFP4 in the kernel, mixed by layer and by band of rows."""

from dataclasses import replace
from itertools import cycle, islice

import pytest
import torch

from monokernel.backends.cuda.experts import PackedExperts
from monokernel.backends.cuda.packing import PackedModel
from monokernel.backends.cuda.plan import Plan
from monokernel.backends.cuda.streams import Streams
from monokernel.model.formats import ENCODINGS
from monokernel.model.presets import SHAPES
from monokernel.model.spec import NEVER_QUANTISED
from monokernel.weights.base import MATRICES
from tests.support.drafters import make_drafter
from tests.support.families import spec_of
from tests.support.mixes import RandomMix, as_q4_k_m, mixed
from tests.support.specs import make_spec, routed_spec

from .rig import CARDS, TOLERANCE, Rig, forced_logits, gpu_as, random_tokens
from .test_compile import H100
from .test_families import DELTA, LATENT, errors

EVERY = [*ENCODINGS, None]
# Between them, these have every kind of code and of scale. The blocks' rows end within bands, and in odd numbers.
DENSE = mixed(
    make_spec(256, 1792, 8, 2, qkv_bias=True),
    "q6_k",
    qkv=[("q4_k", "q4_k", "q6_k", None), ("q5_0", None, "q8_0", None)],
    out=["q4_0", "q5_k_short"],
    gate_up=["q4_k", "q4_1"],
    down=["nvfp4", "int4_g32"],
)
ROUTED = mixed(
    routed_spec(4, 2, 256, hidden=256, dtype="float16"),
    None,
    qkv=["q8_0", "q8_0"],
    out=[None, None],
    experts_gate_up=["q5_k", None],
    experts_down=["q6_k", "q4_k"],
)


def test_unpacking_gives_exactly_the_dequantised_weights_in_every_format(make_runtime):
    """Each layer's keys have one format, and its values the next."""
    pairs = list(zip(EVERY[::2], EVERY[1::2], strict=True))
    spec = make_spec(512, 64, windows=(0,) * len(pairs))
    spec, runtime = mixed(spec, None, qkv=[("q4_0", *pair, None) for pair in pairs]), make_runtime(sms=5)
    model = PackedModel(weights := RandomMix(spec), Plan(spec, runtime.gpu), runtime, lambda *_: None)
    for index, pair in enumerate(pairs):
        layer, want = model.unpack(index), weights.layer(index, runtime.device, model.dtype)
        for name in MATRICES:
            assert torch.equal(getattr(layer, name), getattr(want, name)), (pair, name)


def test_logits_match_the_reference_and_keep_their_bits_in_steps_of_several_tokens(make_runtime):
    rig = Rig(RandomMix(DENSE), make_runtime(sms=5, shared_bytes=150_000), max_batch=8)
    tokens = random_tokens(DENSE, 11)
    assert rig.worst_error(tokens, prefilled=9) < TOLERANCE["bfloat16"]
    assert torch.equal(forced_logits(rig.backend, tokens, 5), forced_logits(rig.backend, tokens, 5, step_tokens=8))


def test_experts_differ_by_layer(make_runtime):
    rig = Rig(RandomMix(ROUTED), make_runtime(sms=3))
    assert rig.worst_error(random_tokens(ROUTED, 9), prefilled=6) < TOLERANCE["float16"]

    model, device = rig.backend._model, rig.runtime.device
    experts, inputs = PackedExperts(model, 1, rig.runtime), torch.eye(256, dtype=model.dtype, device=device)[::7]
    chosen = torch.tensor([[3, 4]] * len(inputs), dtype=torch.int16, device=device)
    for layer in range(2):
        model.unpack(layer)
        for name, matrix in rig.weights.expert(layer, 3, device, model.dtype).items():
            own = inputs if name == "gate_up" else inputs[:, None].expand(-1, 2, -1)
            got = experts.multiply(model.unpacked[0], name, own, experts.group(chosen))
            assert torch.equal(got[:, 0], matrix.T[::7]), (layer, name)


def by_turns(spec, *formats):
    """Every matrix, and every part of "qkv", takes the next format."""
    turns, layers = cycle(formats), []
    for layer in spec.layers:
        names = (name for name in layer.all_matrices(spec.hidden) if name not in NEVER_QUANTISED)
        layers.append({name: tuple(islice(turns, len(layer.qkv_parts) if name == "qkv" else 1)) for name in names})
    return replace(spec.with_formats(layers), head_format=formats[0])


# The spec, the emulator's limits, and the rig's options.
FURTHER = {
    "older formats, without TMA, in two passes": (
        by_turns(make_spec(200, 2100, 4, 2), "mxfp4", "int4", None, "fp8", "q5_0"),
        {"capability": (8, 6)},
        {"one_pass": False},
    ),
    "delta nets, a shared expert, a drafter": (
        by_turns(spec_of("qwen3_5_moe", **DELTA, linear_num_value_heads=2), "q8_0", "q5_1", None, "q4_0"),
        {},
        {"drafts": True},
    ),
    "latent attention": (by_turns(spec_of("glm4_moe_lite", **LATENT), "q4_1", "q5_0", "int4_g32"), {}, {}),
    "two ranks": (by_turns(make_spec(256, 768, 4, 2, 64, dtype="float16"), "q6_k", "q4_k", "q5_k"), {}, {"ranks": 2}),
}


def check_further(case, make_runtime):
    spec, limits, options = FURTHER[case]
    if (options := dict(options)).pop("drafts", False):
        options["drafter"] = make_drafter(spec, vocab=spec.vocab, layer={"heads": 2, "kv_heads": 2, "head_dim": 32})
    rig = Rig(RandomMix(spec), make_runtime(sms=4, shared_bytes=150_000, **limits), 64, 8, check=True, **options)
    tokens = random_tokens(spec, 14)
    got = forced_logits(rig.backend, tokens, 5)
    assert errors(got, rig.reference_logits(tokens, 5)).median() < 2 * TOLERANCE[spec.dtype]
    assert torch.equal(forced_logits(rig.backend, tokens, 5, step_tokens=8), got)
    assert bool(rig.backend.drafter) == ("drafter" in options)


@pytest.mark.gpu  # The emulator passes them too, but takes minutes.
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", FURTHER)
def test_mixes_run_in_other_families_and_builds(case, card):
    check_further(case, lambda **limits: gpu_as(card))


@pytest.mark.parametrize("shape", ["smollm2-1.7b", "qwen3-coder-30b-a3b"])
def test_a_mix_takes_its_files_bytes_and_no_more_kinds_of_layer(shape):
    plan = Plan(spec := as_q4_k_m(SHAPES[shape]), H100)
    stored = spec.weight_bytes - 2 * spec.vocab * spec.hidden
    assert stored < Streams(plan).total_bytes < 1.005 * stored
    assert spec.kinds == SHAPES[shape].with_experts(format="q4_k").kinds
