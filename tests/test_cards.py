import pytest

from monokernel.cards import peak_bandwidth


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("NVIDIA H100 80GB HBM3", 3350),
        ("NVIDIA H100 PCIe", 2000),
        ("NVIDIA H200", 4800),
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA A100-PCIE-40GB", 1555),
        ("NVIDIA A10", 600),
        ("NVIDIA L4", 300),
        ("NVIDIA L40S", 864),
        ("NVIDIA GeForce RTX 3090", 936),
        ("NVIDIA GeForce RTX 3090 Ti", 1008),
    ],
)
def test_a_card_gets_its_own_figure_and_not_a_namesake_s(name, gigabytes):
    assert peak_bandwidth(name) == gigabytes * 1e9


@pytest.mark.parametrize(
    "name", ["CPU", "", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA RTX A4000"]
)
def test_an_unlisted_device_gets_no_guess(name):
    assert peak_bandwidth(name) is None
