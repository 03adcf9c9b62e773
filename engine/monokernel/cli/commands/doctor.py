"""`monokernel doctor`. It reports what it can even where torch is missing or broken."""

import os
import platform
import subprocess
from argparse import Namespace
from dataclasses import dataclass
from importlib import metadata

from ...gpus import BLACKWELL, BLACKWELL_DRIVER, BLACKWELL_FIX

_PACKAGES = ("safetensors", "tokenizers", "huggingface_hub", "jinja2", "llguidance", "gradio", "plotly")
_CUPYS = ("cupy", *(f"cupy-cuda{major}x" for major in range(11, 16)))
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_PATH", "CUDA_HOME", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")


@dataclass(frozen=True)
class _Driver:
    """Unlike torch, nvidia-smi sees a card that torch's build can't use."""

    gpus: str
    version: str
    too_old_for_blackwell: bool = False


def run(args: Namespace) -> int:
    """Exits with 0 if models can run, on whichever backend, and the report's checks pass."""
    driver = _ask_driver()
    cupys = list(filter(_version, _CUPYS))
    missing = [name for name in _PACKAGES if _version(name) is None]
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("GPU", driver.gpus)
    _show("Driver", driver.version)
    _show("CuPy", ", ".join(f"{name} {_version(name)}" for name in cupys) or "not installed")
    _show("transformers", _version("transformers") or "not installed; only the race and `bench --compare` use it")
    if args.report:
        _show("System", platform.platform())
        _show("Packages", ", ".join(f"{name} {_version(name) or 'absent'}" for name in ("monokernel", *_PACKAGES)))
        settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
        _show("Environment", " ".join(settings) or "no CUDA settings")
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        _show("torch", f"fails to import ({error})")
        _show("Backend", "none")
        missing.insert(0, "torch")
        kernel_runs = healthy = False
    else:
        from .doctor_checks import check_backend, check_kernel

        kernel_runs, healthy = check_backend(_show)
        if args.report:
            healthy &= check_kernel(_show, kernel_runs)
        if max(args.gpus, args.ranks or 1) > 1:
            from ...bench.ranks_check import check_ranks

            healthy &= check_ranks(args.gpus, args.ranks, _show)
    if driver.too_old_for_blackwell and not kernel_runs:
        _show("Blackwell", f"driver {driver.version} is too old for this card; {BLACKWELL_FIX}")
    if missing:
        _show("Missing", f"{', '.join(missing)}; run `pip install {' '.join(missing)}`")
    return 0 if healthy and not missing else 1


def _show(label: str, text: str) -> None:
    """At once, so that a check that hangs or crashes leaves the rows before it."""
    print(f"{label:<15}{text}", flush=True)


def _ask_driver() -> _Driver:
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=30, check=False)
    except FileNotFoundError:
        return _Driver("none found", "none found (no nvidia-smi)")
    except (OSError, subprocess.TimeoutExpired) as error:
        return _Driver("unknown", f"nvidia-smi failed: {error}")
    cards = [line.rsplit(", ", 3) for line in answer.stdout.strip().splitlines()]
    if answer.returncode or not cards or any(len(card) != 4 for card in cards):
        return _Driver("unknown", f"nvidia-smi failed: {' '.join((answer.stdout + answer.stderr).split())}")
    version, blackwell = cards[0][2], any(_major(card[3]) >= BLACKWELL for card in cards)
    names = "; ".join(f"{name}, {memory}" for name, memory, *_ in cards)
    return _Driver(names, version, blackwell and 0 < _major(version) < BLACKWELL_DRIVER)


def _major(version: str) -> int:
    """0 for nvidia-smi's "[N/A]"."""
    major = version.partition(".")[0]
    return int(major) if major.isdecimal() else 0


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
