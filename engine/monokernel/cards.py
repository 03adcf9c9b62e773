"""Datasheet memory bandwidth of NVIDIA cards: the ceiling that decode speed is reported against."""

import re

# Words of the name that CUDA reports, and GB/s. The entry that matches the most words wins.
_GIGABYTES_PER_SECOND = {
    "B200": 8000,
    "H200": 4800,
    "H100 80GB HBM3": 3350,
    "H100 NVL": 3900,
    "H100 PCIe": 2000,
    "A100 SXM4 80GB": 2039,
    "A100 80GB PCIe": 1935,
    "A100 40GB": 1555,
    "A40": 696,
    "A30": 933,
    "A10": 600,
    "A10G": 600,
    "L40S": 864,
    "L40": 864,
    "L4": 300,
    "T4": 320,
    "RTX A6000": 768,
    "RTX A5000": 768,
    "RTX 6000 Ada": 960,
    "RTX PRO 6000 Blackwell Workstation": 1792,
    "RTX 5090": 1792,
    "RTX 5080": 960,
    "RTX 5070 Ti": 896,
    "RTX 5070": 672,
    "RTX 4090": 1008,
    "RTX 4080 SUPER": 736,
    "RTX 4080": 717,
    "RTX 4070 Ti SUPER": 672,
    "RTX 4070": 504,
    "RTX 3090 Ti": 1008,
    "RTX 3090": 936,
    "RTX 3080 Ti": 912,
    "RTX 3070 Ti": 608,
    "RTX 3070": 448,
}
# These share a name with a whole desktop or server card, but not its memory.
_VARIANTS = {"laptop", "mig"}


def peak_bandwidth(device_name: str) -> float | None:
    """Bytes per second, or None for a device that isn't listed."""
    words = _words(device_name)
    matches = [card for card in _GIGABYTES_PER_SECOND if _words(card) <= words]
    if not matches or words & _VARIANTS:
        return None
    return _GIGABYTES_PER_SECOND[max(matches, key=lambda card: len(_words(card)))] * 1e9


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
