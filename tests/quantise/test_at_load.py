import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from monokernel import Engine, Request
from monokernel.backends.select import weight_bytes_per_token
from monokernel.cli import main
from monokernel.errors import ModelError, RequestError
from monokernel.quantise.at_load import quantise
from monokernel.quantise.calibration import Calibration, balance
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.base import MATRICES
from monokernel.weights.formats.int4 import round_to_nearest
from monokernel.weights.random import RandomWeights
from tests.support import scripted
from tests.support.checkpoints import load_weights
from tests.support.families import CASES, spec_of
from tests.support.specs import changed

CPU = torch.device("cpu")
FORMATS = ["fp8", "int4"]
EVERY_PART = dict.fromkeys(("tied", "qkv_bias", "out_bias", "mlp_bias", "qk_norm"), True)
SPEC = changed(scripted.SPEC, hidden=128, intermediate=192, windows=(0, 8, 0), **EVERY_PART)


def build(weights, device=CPU):
    return Model(weights, device, torch.float32, 128)


def logits(model, ids=range(0, 320, 7)):
    ids = torch.tensor(ids, device=model.embedding.device)
    return model.logits(model.forward(ids, model.embedding.new_zeros(cache_shape(model.spec, 128)), 0))


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("format", "least", "most"), [("fp8", 0.05, 0.15), ("int4", 0.2, 0.45)])
def test_a_quantised_model_is_as_near_as_its_bits_allow(format, least, most, dtype, device):
    """Thirteen matrices in a row each add about 2.7% of error, or 9% at 4 bits, in quadrature."""
    weights, device = RandomWeights(changed(SPEC, dtype=dtype)), torch.device(device)
    exact = build(weights, device)
    stored = getattr(torch, dtype)  # The same seed gives other noise in another dtype.
    exact.head = weights.head(device, stored).float()
    for index in range(len(SPEC.layers)):
        layer = weights.layer(index, device, stored)
        exact.layers[index] = replace(
            layer, **{name: part.float() for name, part in vars(layer).items() if part is not None}
        )
    assert least < distance(logits(build(quantise(weights, format), device)), logits(exact)) < most


def test_balancing_leaves_the_function_as_it_was():
    model, generator = build(RandomWeights(SPEC)), torch.Generator().manual_seed(0)
    before, first = logits(model), model.layers[0]
    power = {name: (3 * torch.randn(getattr(first, name).shape[1], generator=generator)).exp() for name in MATRICES}
    model.layers = [balance(SPEC.layers[0], layer, power)[0] for layer in model.layers]
    assert all(distance(getattr(model.layers[0], name), getattr(first, name)) > 0.3 for name in MATRICES)
    assert distance(logits(model), before) < 1e-5


@pytest.mark.parametrize("format", FORMATS)
def test_the_twin_holds_the_kernels_values_in_any_order_and_dtype(format):
    in_order, out_of_order = (quantise(RandomWeights(SPEC), format) for _ in range(2))
    coded = [in_order.quantised_layer(index, CPU, torch.bfloat16) for index in range(len(SPEC.layers))]
    for index, dtype in ((2, torch.bfloat16), (0, torch.float32), (2, torch.float32), (1, torch.bfloat16)):
        vectors, matrices = coded[index]
        plain = out_of_order.layer(index, CPU, dtype)
        assert {matrix.format for matrix in matrices.values()} == {format}
        for name, part in (vectors.vectors() | {name: matrices[name].dequantise() for name in MATRICES}).items():
            assert getattr(plain, name).dtype == dtype
            assert torch.equal(getattr(plain, name), part.to(dtype)), name


def test_a_tied_head_goes_to_fp8_and_the_embedding_stays():
    weights = RandomWeights(SPEC)
    quantised = quantise(weights, "int4")
    assert (quantised.spec.tied, quantised.spec.head_format) == (False, "fp8")
    embedding = weights.embedding(CPU, torch.bfloat16)
    assert torch.equal(quantised.embedding(CPU, torch.bfloat16), embedding)
    assert 0.01 < distance(quantised.head(CPU, torch.bfloat16), embedding) < 0.03


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e6])
def test_a_weight_that_cannot_be_quantised_is_reported(format, value):
    class Damaged(RandomWeights):
        def layer(self, index, device, dtype):
            layer = super().layer(index, device, dtype)
            layer.out[3, 5] = value if index == 1 else 0
            return layer

    with pytest.raises(ModelError, match="Layer 1 has a weight"):
        build(quantise(Damaged(SPEC), format))


def test_only_the_kernel_reads_fewer_bytes():
    spec, layers, head = quantise(RandomWeights(SPEC), "int4").spec, 3 * 128 * (128 + 64 + 3 * 192), 320 * 128
    kernel, pytorch = (SimpleNamespace(name=name, dtype="bfloat16") for name in ("monokernel", "pytorch"))
    assert weight_bytes_per_token(kernel, spec) == (36 * layers + 66 * head) / 64
    assert weight_bytes_per_token(kernel, replace(spec, head_format=None)) == 36 * layers / 64 + 2 * head
    assert weight_bytes_per_token(pytorch, spec) == weight_bytes_per_token(kernel, SPEC) == 2 * (layers + head)


@pytest.mark.parametrize("format", FORMATS)
def test_the_engine_runs_and_names_the_format(tiny_model, format):
    request = Request([5, 6, 7], max_tokens=1, temperature=0, logprobs=0)
    with Engine.load(tiny_model, backend="pytorch") as plain:
        assert (plain.info.weights, "expands" in (plain.info.note or "")) == (plain.info.dtype, False)
        expected = plain.generate(request).logprobs
    with Engine.load(tiny_model, backend="pytorch", weights=format) as engine:
        assert engine.info.weights == format
        assert f"expands the {format} weights" in engine.info.note
        assert engine.generate(request).logprobs != expected


@pytest.mark.parametrize("format", ["int8", "", 4, ["fp8"]])
def test_an_unknown_format_is_refused_before_the_model_is_looked_for(format):
    with pytest.raises(RequestError, match="use fp8 or int4") as caught:
        Engine.load("/no/such/model", weights=format)
    assert caught.value.field == "weights"


def test_bench_names_the_format(tiny_model, capsys):
    options = ["--weights", "int4", "--backend", "pytorch", "--context", "4", "--tokens", "4", "--runs", "1", "--json"]
    assert main(["bench", "--model", str(tiny_model), *options]) == 0
    assert json.loads(capsys.readouterr().out)["weights"] == "int4"


@pytest.mark.real_model
def test_int4_beats_plain_rounding_on_real_layers(real_model):
    from tokenizers import Tokenizer

    weights = load_weights(real_model)
    weights.spec = changed(weights.spec, windows=(0,) * 4)
    with open(json.decoder.__file__, encoding="utf-8") as file:
        ids = Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(file.read()).ids[1000:1128]

    def states(model):
        residual = model.forward(torch.tensor(ids), torch.zeros(cache_shape(model.spec, 128)), 0)
        return torch.nn.functional.normalize(residual)

    model = build(weights)
    exact, ours = states(model), states(build(quantise(weights, "int4")))
    for layer in model.layers:
        for matrix in (getattr(layer, name) for name in MATRICES):
            matrix.copy_(round_to_nearest(matrix.bfloat16()).dequantise())
    assert distance(ours, exact) < 0.9 * distance(states(model), exact)


@pytest.mark.parametrize("case", CASES)
def test_balancing_leaves_every_family_s_function_as_it_was(case):
    weights, ids = RandomWeights(spec_of(case, dtype="float32")), list(range(3, 100))
    model, calibration = Model(weights, CPU, torch.float32, 128), Calibration(weights, CPU, torch.float32)
    expected, first = logits(model, ids), model.layers[0]
    for index, experts in enumerate(model.experts):
        model.layers[index] = calibration.balanced(index)[0]
        experts[:] = [calibration.balanced_expert(index, each)[0] for each in range(len(experts))]
    assert not torch.allclose(model.layers[0].qkv, first.qkv, atol=1e-3)
    torch.testing.assert_close(logits(model, ids), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("format", "most"), [("fp8", 0.25), ("int4", 0.6)])
@pytest.mark.parametrize("case", ["gemma4-moe", "qwen3_next", "glm4_moe_lite"])
def test_the_later_families_are_quantised(case, format, most):
    weights, ids = RandomWeights(spec_of(case)), list(range(3, 100))
    plain, small = (logits(Model(each, CPU, torch.bfloat16, 128), ids) for each in (weights, quantise(weights, format)))
    assert 0.01 < distance(small, plain) < most
