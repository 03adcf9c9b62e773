"""Finds the data folders: inside the package when installed from a wheel, else at the checkout's root."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parents[1]

KERNELS = _ROOT / "kernels"
PROMPTS = _ROOT / "prompts"
STATIC = _ROOT / "static"
