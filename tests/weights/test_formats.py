import pytest
import torch

from monokernel.weights.formats import fp8, int4, matrix
from monokernel.weights.formats.matrix import GROUP, Quantised

DTYPES = [torch.bfloat16, torch.float16]
METHODS = {
    "fp8": fp8.quantise,
    "fine fp8": lambda values: fp8.quantise_finely(values, torch.ones(values.shape[1])),
    "int4": lambda values: int4.quantise(values, torch.ones(values.shape[1])),
    "plain": int4.round_to_nearest,
}


def noise(rows, columns, dtype=torch.bfloat16):
    return (torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) / 20).to(dtype)


def e4m3(byte):
    sign, exponent, fraction = (-1) ** (byte >> 7), byte >> 3 & 15, byte & 7
    return sign * (fraction / 8 * 2**-6 if exponent == 0 else (1 + fraction / 8) * 2 ** (exponent - 7))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fp8_code_is_scaled_by_its_group_and_rounded_once(dtype):
    codes = [byte for byte in range(256) if byte & 0x7F != 0x7F]
    scales = torch.tensor([[0.013, -3.1, 0.0, 127.0]], dtype=dtype)
    found = Quantised("fp8", torch.tensor([codes], dtype=torch.uint8), scales).dequantise()
    exact = [e4m3(byte) * scales[0, column // GROUP].item() for column, byte in enumerate(codes)]
    assert torch.equal(found[0], torch.tensor(exact).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_int4_code_and_zero_point_is_rounded_once(dtype):
    codes, zeros = torch.arange(16).repeat(17, 1), torch.arange(17)[:, None]
    scales = torch.full((17, 1), 0.0137, dtype=dtype)
    found = Quantised("int4", codes.byte(), scales, zeros.byte()).dequantise()
    assert torch.equal(found, ((codes - zeros) * scales.double()).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [8, 64, 200])
@pytest.mark.parametrize(("method", "error"), [("fp8", 0.03), ("fine fp8", 0.025), ("int4", 0.095), ("plain", 0.1)])
def test_the_error_is_what_the_bits_allow(method, error, columns, dtype):
    values = noise(37, columns, dtype)
    found = METHODS[method](values)
    assert (found.codes.dtype, found.scales.shape) == (torch.uint8, (37, -(-columns // GROUP)))
    assert found.dequantise().dtype == dtype
    assert (found.dequantise() - values).float().norm() < error * values.float().norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_awkward_rows_survive(method, dtype):
    row = noise(1, 100).float()
    values = torch.cat([row * 0, row * 0 + 3, row.abs(), -row.abs(), row * 1e-6, row * 2000]).to(dtype)
    found = METHODS[method](values)
    assert found.flaw() is None
    assert found.format == "fp8" or max(found.codes.max(), found.zeros.max()) <= 15
    missed = (found.dequantise().float() - values).abs().amax(1)
    assert (missed <= 0.2 * values.abs().amax(1) + 1e-6).all()
    assert not found.dequantise()[0].any()


def test_each_fp8_row_has_its_own_scale():
    values = noise(2, 256) * torch.tensor([[1e-6], [1e3]]).bfloat16()
    missed = (fp8.quantise(values).dequantise() - values).float().norm(dim=1)
    assert (missed < 0.03 * values.float().norm(dim=1)).all()


@pytest.mark.parametrize(("search", "plain"), [(int4.quantise, "plain"), (fp8.quantise_finely, "fp8")])
def test_a_search_spares_the_columns_that_matter(search, plain):
    values, importance = noise(256, 128), torch.ones(128)
    importance[::16] = 100

    def cost(found):
        return ((found.dequantise().float() - values).square() * importance).sum()

    blind = search(values, torch.ones(128))
    assert cost(search(values, importance)) < 0.8 * min(cost(blind), cost(METHODS[plain](values)))


@pytest.mark.parametrize("method", METHODS)
def test_slabs_do_not_change_the_result(method, monkeypatch):
    values = noise(37, 200)
    whole = METHODS[method](values).dequantise()
    monkeypatch.setitem(matrix._SLAB_VALUES, "cpu", 1000)
    assert torch.equal(METHODS[method](values).dequantise(), whole)


def test_a_matrix_is_cut_between_rows_and_between_groups():
    matrix = int4.round_to_nearest(torch.randn(6, 200).bfloat16())
    whole, swapped = matrix.dequantise(), torch.arange(128).roll(64)
    assert torch.equal(matrix.take_rows(torch.tensor([4, 1])).dequantise(), whole[[4, 1]])
    for columns in (slice(64, 128), slice(128, None), swapped):
        assert torch.equal(matrix.take_columns(columns).dequantise(), whole[:, columns])
    for columns in (slice(32, 96), slice(32)):
        with pytest.raises(ValueError, match="runs of 64 columns"):
            matrix.take_columns(columns)
