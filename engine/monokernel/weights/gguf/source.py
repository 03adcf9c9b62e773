"""A model that is a GGUF file, or several."""

import glob
import json
import shutil
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from ...errors import ModelError
from ...files import write_whole
from ...model.config import Config
from ...model.families import read_spec
from ...model.quant_config import GGUF_FORMATS
from ..base import Weights
from ..hub import Source
from ..safetensors_io import Stored
from .choice import parts_of
from .config import as_config
from .header import Header, inconsistent
from .reader import read_header
from .tensors import Tensors
from .tokenizer import Vocabulary

_PEEKS = (1 << 20, 1 << 24, 1 << 27)  # Bytes in which a header may end. A large vocabulary takes about 13 MB.


class GgufSource(Source):
    """Its folder lasts only as long as it does, and has the config's and tokenizer's files that the header implies."""

    def __init__(self, files: Source, name: str) -> None:
        """Reads and checks the headers, which is all that it downloads."""
        scratch = Path(mkdtemp(prefix="monokernel-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self._files, self._names = files, parts_of(name)
        super().__init__(scratch / Path(self._names[0]).name, files.commit)  # So that messages name the model.
        self.path, self.notes = files.folder / self._names[0], files.notes
        self.folder.mkdir()
        self._parts = [self._read(name) for name in self._names]
        self._header = _joined(self._parts)
        config = as_config(self._header)
        self._tensors = Tensors(self._header, read_spec(Config(config, str(self.path))))
        self._config = Config(config | {GGUF_FORMATS: self._tensors.formats()}, str(self.path))
        self._write("config.json", dict(self._config.values))

    def fetch(self, patterns: Sequence[str], stage: str) -> None:
        if "tokenizer.json" in patterns:
            vocabulary = Vocabulary(self._header)
            write_whole(self.folder / "tokenizer.json", vocabulary.tokenizer().to_str())
            self._write("tokenizer_config.json", vocabulary.tokenizer_config())
            self._write("generation_config.json", vocabulary.generation_config())

    def mark_whole(self) -> None:
        self._files.mark_whole()

    def tensors(self) -> dict[str, Stored]:
        self._files.fetch([glob.escape(name) for name in self._names], "Downloading weights")
        for part in self._parts:
            part.check_whole()
        return self._header.tensors

    def weights(self) -> Weights:
        self.tensors()
        return self._tensors.open(self, self._config)

    def _read(self, name: str) -> Header:
        file = self._files.folder / name
        if not self._files.has(name):
            raise ModelError(f"{file} is missing; download all {len(self._names)} parts{self._files.hint()}")
        for length in _PEEKS:
            if (start := self._files.peek(name, length)) is None:
                header = read_header(file)
                header.check_whole()
                return header
            write_whole(copy := self.folder / f"{self._names.index(name)}-{length}", start)
            with suppress(EOFError):
                return read_header(file, copy)
        raise inconsistent(file, "its header does not end")

    def _write(self, name: str, values: dict[str, Any]) -> None:
        write_whole(self.folder / name, json.dumps(values))


def _joined(parts: Sequence[Header]) -> Header:
    """The first part has the metadata."""
    for index, part in enumerate(parts):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise ModelError(
                f"{part.file} says that it is number {number} (from 0) of {count} parts, and its name says otherwise; "
                "keep all parts in one folder, named as NAME-00001-of-00003.gguf is"
            )
    tensors = {name: stored for part in parts for name, stored in part.tensors.items()}
    listed = sum(len(part.tensors) for part in parts)
    if len(parts) > 1 and not len(tensors) == listed == parts[0].metadata.get("split.tensors.count", listed):
        raise inconsistent(parts[0].file, "its parts are not of one split")
    return replace(parts[0], tensors=tensors)
