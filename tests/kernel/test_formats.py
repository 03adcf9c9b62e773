"""Quantised weights in the kernel, against PyTorch on the values that their codes stand for."""

from dataclasses import replace

import pytest
import torch

from monokernel.backends.cuda.experts import PackedExperts
from monokernel.backends.cuda.packing import PackedModel
from monokernel.backends.cuda.plan import Plan
from monokernel.quantise.at_load import quantise
from monokernel.weights.base import MATRICES, Layer, PartlyQuantised, QuantisedWeights, expert_shapes
from monokernel.weights.formats.matrix import Quantised, group_count
from monokernel.weights.random import RandomWeights
from tests.support.specs import make_spec, routed_spec

from .rig import TOLERANCE, Rig, random_tokens

FORMATS = [(format, dtype) for format in ("fp8", "int4") for dtype in ("bfloat16", "float16")]


class AnyCodes(QuantisedWeights):
    """Every code and zero point, with scales of either sign and of many sizes, and a 16-bit head, as published."""

    def __init__(self, spec):
        self.spec, self._single = spec, RandomWeights(spec)

    def embedding(self, device, dtype):
        return self._single.embedding(device, dtype)

    def final_norm(self, device, dtype):
        return self._single.final_norm(device, dtype)

    def head(self, device, dtype):
        return self._single.head(device, dtype)

    def quantised_layer(self, index, device, dtype):
        torch.manual_seed(index)
        layer = self._single.layer(index, device, dtype)
        matrices = {name: self._matrix(*getattr(layer, name).shape, device, dtype) for name in MATRICES}
        return Layer.without_matrices(layer.vectors()), matrices

    def _matrix(self, rows, columns, device, dtype):
        groups = (rows, group_count(columns))
        scales = (torch.randn(groups) * 2.0 ** torch.randint(-16, -6, groups)).to(device, dtype)
        if self.spec.layer_format == "int4":
            codes, zeros = torch.randint(16, (rows, columns)), torch.randint(17, groups)
            return Quantised("int4", codes.to(device, torch.uint8), scales, zeros.to(device, torch.uint8))
        codes = torch.randint(127, (rows, columns)) + 128 * torch.randint(2, (rows, columns))
        return Quantised("fp8", codes.to(device, torch.uint8), scales)


@pytest.mark.parametrize(("format", "dtype"), FORMATS)
def test_unpacking_gives_exactly_the_dequantised_weights(make_runtime, format, dtype):
    spec, runtime = make_spec(128, 192, 6, 1, dtype=dtype, layer_format=format), make_runtime(sms=5)
    model = PackedModel(weights := AnyCodes(spec), Plan(spec, runtime.gpu), runtime, lambda *_: None)
    for index in range(len(spec.layers)):
        layer, want = model.unpack(index), weights.layer(index, runtime.device, model.dtype)
        for name in MATRICES:
            assert torch.equal(getattr(layer, name), getattr(want, name)), name


class AnyMxfp4(PartlyQuantised):
    """Every code, and every exponent that gives normal numbers."""

    def quantised_expert(self, layer, index, device, dtype):
        torch.manual_seed(100 * layer + index)
        matrices = {}
        for name, (rows, columns) in expert_shapes(self.spec).items():
            codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
            scales = 2.0 ** torch.randint(-125, 126, (rows, columns // 32))
            matrices[name] = Quantised("mxfp4", codes.to(device), scales.to(device, dtype))
        return matrices


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "int4", None])
def test_prefill_multiplies_by_exactly_the_experts_picked(make_runtime, format):
    """Inputs with a single 1 read the columns back. Experts get from no picks to more than a launch's shares hold."""
    spec, runtime = routed_spec(7, 2, 128, hidden=96), make_runtime(sms=5)
    if format == "mxfp4":
        weights = AnyMxfp4(RandomWeights(spec.with_experts(format=format)))
    else:
        weights = quantise(RandomWeights(spec), format)
    model, device = PackedModel(weights, Plan(weights.spec, runtime.gpu), runtime, lambda *_: None), runtime.device
    assert torch.equal(model.unpack(1).router, weights.layer(1, device, model.dtype).router)

    experts, random = PackedExperts(model, 1, runtime), torch.Generator().manual_seed(0)
    ids = torch.arange(8, dtype=torch.int16).repeat_interleave(torch.tensor([1, 9, 0, 17, 33, 32, 131, 3]))
    chosen = ids[torch.randperm(len(ids), generator=random)].view(-1, 2).to(device)
    for name, (rows, columns) in expert_shapes(spec).items():
        matrices = torch.stack([weights.expert(1, index, device, model.dtype)[name] for index in range(7)])
        each = 1 if name == "gate_up" else 2  # Inputs a token.
        ones = torch.arange(len(chosen) * each, device=device).view(-1, each) % columns
        inputs = torch.eye(model.plan.routed_ffn.mlp[name].columns, dtype=model.dtype, device=device)[ones].squeeze(1)
        got, real = experts.multiply(model.unpacked[0], name, inputs, experts.group(chosen))[..., :rows], chosen < 7
        assert torch.equal(got[real], matrices[chosen[real].long(), :, ones.expand(-1, 2)[real]]), name


@pytest.mark.parametrize(
    ("weights", "tuning"),
    [
        (quantise(RandomWeights(make_spec(72, 173, 6, 2, qkv_bias=True, mlp_bias=True, tied=True)), "fp8"), {}),
        (quantise(RandomWeights(make_spec(200, 1700, dtype="float16")), "int4"), {"resident_registers": 0}),
        (AnyCodes(replace(make_spec(90, 130, tied=True), layer_format="int4")), {}),
    ],
    ids=["fp8, padded", "int4, streamed", "int4 with a 16-bit head"],
)
def test_logits_match_the_dequantised_reference(make_runtime, weights, tuning):
    rig = Rig(weights, make_runtime(sms=5), **tuning)
    assert rig.worst_error(random_tokens(rig.spec, 12), prefilled=9) < TOLERANCE[rig.spec.dtype]
