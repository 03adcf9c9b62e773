"""Which of a folder's or a repository's GGUF files make up the model that was asked for, by their names."""

import re
from collections.abc import Iterable

from ...errors import ModelError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_MOST_SHOWN = 40


def parts_of(name: str) -> list[str]:
    """All the files of a split model, from the name of any."""
    count = int(part[1]) if (part := _PART.search(name)) else 0
    return [_PART.sub(f"-{index + 1:05}-of-{count:05}", name) for index in range(count)] or [name]


def models_among(names: Iterable[str]) -> dict[str, str]:
    """A file of each model, by its name without a part's number. Where there is a whole file too, that one."""
    found = [name for name in names if name.lower().endswith(".gguf") and not re.search("mmproj|imatrix", name.lower())]
    return {_PART.sub("", name): name for name in sorted(found)}


def choose(names: Iterable[str], tag: str | None, place: str) -> str:
    """`tag` is how the file's name ends, such as Q4_K_M, or the whole name."""
    models = models_among(names)
    ending = re.compile(rf"(^|[-._/]){re.escape(_PART.sub('', tag or ''))}(\.gguf)?$", re.IGNORECASE)
    matching = [name for name in models if tag is None or ending.search(name)]
    if len(matching) == 1:
        return models[matching[0]]
    if not models:
        raise ModelError(f"{place} has no GGUF file")
    found = ("several GGUF files" if matching else "no GGUF file") + (f" for {tag}" if tag else "")
    choices = ", ".join((matching or [*models])[:_MOST_SHOWN])
    raise ModelError(f"{place} has {found}; end the model's name in :TYPE or :FILE to choose among {choices}")
