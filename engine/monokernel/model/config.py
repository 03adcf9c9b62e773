"""Reads a model's text files, however an editor saved them, and checks each setting as it is used."""

import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import files
from ..errors import ModelError, UnsupportedError
from ..files import decode_text as decode_text

_LISTINGS = ("tokenizer.json", "model.safetensors.index.json")  # They have a line for every token or tensor.
MOST_NESTING = 64
MOST_INTEGER = 2**31 - 1
# Far above any published model's. Time and memory grow with these before any tensor can contradict them.
LARGEST = {
    "hidden_size": 1 << 17,
    "num_attention_heads": 1 << 12,
    "head_dim": 1 << 12,
    "intermediate_size": 1 << 20,
    "moe_intermediate_size": 1 << 20,
    "num_experts": 1 << 14,
    "num_local_experts": 1 << 14,
    "vocab_size": 1 << 22,
}


def size_limit(name: str) -> int:
    """The most bytes in a model's text file of this name."""
    return (128 if name in _LISTINGS else 16) * files.MIB


def read_text(path: Path) -> str:
    if not os.path.exists(path):
        raise ModelError(f"{path} is missing; download the model again, or check the folder")
    return files.read_text(path, size_limit(path.name), ModelError).replace("\r\n", "\n")


def fetch_again(path: Path) -> str:
    """The remedy for a damaged file. In the Hub's cache it is a link, which would be made again to the same bytes."""
    return f"delete {os.path.realpath(path) if os.path.islink(path) else 'it'} and download it again"


def parse_object(text: str, path: Path) -> dict[str, Any]:
    try:
        values: dict[str, Any] = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); correct it, or {fetch_again(path)}") from None
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object; correct it, or {fetch_again(path)}")
    return values if path.name in _LISTINGS else _well_formed(values, path, MOST_NESTING)


def _well_formed(value: Any, path: Path, levels: int) -> Any:
    """A copy that is safe to compare, print and encode: shallow enough, and with U+FFFD for a lone surrogate."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if not isinstance(value, dict | list):
        return value
    if not levels:
        raise ModelError(f"{path} is nested more than {MOST_NESTING} levels deep; correct it, or {fetch_again(path)}")
    if isinstance(value, list):
        return [_well_formed(each, path, levels - 1) for each in value]
    return {_well_formed(key, path, 0): _well_formed(each, path, levels - 1) for key, each in value.items()}


def _number(text: str) -> float:
    """Some tools write 2 as 2.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


@dataclass(frozen=True)
class Config:
    """A JSON object. A null value counts as absent, and a setting with no default is required."""

    values: Mapping[str, Any]
    source: str = "config.json"

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        if optional and not os.path.exists(path):
            return cls({}, str(path))
        return cls(parse_object(read_text(path), path), str(path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, like: str | None = None) -> int:
        """It has its own limit in LARGEST, or that of the setting that it is `like`."""
        value, maximum = self.get(key, default), LARGEST.get(like or key, MOST_INTEGER)
        if type(value) is not int or value < minimum:
            raise self.wrong(key, f"a whole number, {minimum} or more")
        if value > maximum:
            raise self.wrong(key, f"at most {maximum:,}")
        return value

    def number(self, key: str, default: float | None = None, *, minimum: float = 1e-30, maximum: float = 1e30) -> float:
        """The widest bounds leave it well within FP32, in which models compute."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not minimum <= value <= maximum:
            raise self.wrong(key, f"a positive number, from {minimum:g} to {maximum:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.wrong(key, "an object")
        return Config(value, f"{key} in {self.source}")

    def with_defaults(self, **defaults: Any) -> "Config":
        """For absent settings. A null stays, since it may mean "none"."""
        return Config({**defaults, **self.values}, self.source)

    def only(self, key: str, *supported: Any) -> None:
        """Refuses any other value of a setting that changes the maths."""
        if self.get(key) is not None and self.get(key) not in supported:
            wanted = " or ".join(json.dumps(each).strip('"') for each in supported)
            raise self.unsupported(key, f"{wanted}, since no other is supported")

    def wrong(self, key: str, wanted: str) -> ModelError:
        found = "missing" if self.get(key) is None else reprlib.repr(self.values[key])
        return ModelError(f"{self.source}: {key} is {found}; it must be {wanted}")

    def unsupported(self, key: str, wanted: str) -> ModelError:
        """As `wrong`, for a value that transformers may implement. A missing one is only wrong."""
        error = self.wrong(key, wanted)
        return error if self.get(key) is None else UnsupportedError(*error.args)
