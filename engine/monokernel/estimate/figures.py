"""The one file of GPU figures. benchmarks/figures.py measures them; the calculator and the docs' tables read them."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import MonokernelError
from ..files import write_whole
from ..model.config import Config

SHIPPED = Path(__file__).with_name("figures.json")
_HEADER = {"format": "monokernel-figures", "version": 1}


@dataclass(frozen=True)
class Case:
    """What was measured. The defaults are those of `monokernel bench`."""

    shape: str
    real: bool = False  # The model's real weights, not random ones.
    weights: str | None = None
    context: int = 128
    tokens: int = 512
    batch: int = 1
    workload: str | None = None
    sampling: str = ""  # As options, such as "--top-p 0.8".
    profile: bool = False
    backend: str = "monokernel"
    kv: str | None = None
    ranks: int | None = None  # On one card.

    @property
    def plain(self) -> bool:
        """One greedy request in the kernel, without speculation, --kv or --ranks."""
        return self == Case(self.shape, self.real, self.weights, self.context, self.tokens)

    def changes(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}


# By card and case: figures under the keys of `bench --json`, and their `source`.
Figures = dict[str, dict[Case, dict[str, Any]]]


def read_figures(path: Path = SHIPPED) -> Figures:
    file = Config.read(path)
    for key, value in _HEADER.items():
        if file.get(key) != value:
            raise file.wrong(key, repr(value))
    try:
        return {
            card: {Case(**entry["case"]): entry["figures"] for entry in entries}
            for card, entries in file.get("cards").items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise MonokernelError(f"{path}: its cards do not hold cases and their figures ({error})") from None


def write_figures(path: Path, figures: Figures) -> None:
    """A case a line, so that a diff shows which changed."""
    cards = []
    for card, cases in figures.items():
        lines = (json.dumps({"case": case.changes(), "figures": found}) for case, found in cases.items())
        cards.append(json.dumps(card) + ": [\n" + ",\n".join(lines) + "\n]")
    write_whole(path, json.dumps(_HEADER)[:-1] + ', "cards": {\n' + ",\n".join(cards) + "\n}}\n")
