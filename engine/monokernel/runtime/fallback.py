"""Loads a model that only transformers implements."""

from importlib.util import find_spec

import torch

from ..backends.base import Backend
from ..backends.baselines.transformers import NOT_INSTALLED, TransformersBackend
from ..backends.pytorch.backend import working_dtype
from ..errors import ModelError, RequestError, UnsupportedError
from ..model.config import Config
from ..options import Progress
from ..weights.drafter_store import NONE
from ..weights.hub import Source
from ..weights.safetensors_io import list_tensors


class Fallback:
    """Making one checks all that needs no weights, so before any download."""

    def __init__(self, config: Config, lack: str, backend: str, weights: str | None, drafter: object) -> None:
        """`lack` is what we don't implement of this model."""
        self._lack = lack = lack.rstrip(".")
        if find_spec("transformers") is None:
            raise UnsupportedError(f"{lack}. Other models run, slowly, through transformers, but {NOT_INSTALLED}")
        from ..backends.baselines.pretrained import Pretrained

        try:
            self._model = Pretrained(config)
        except ModelError as error:
            raise UnsupportedError(f"{lack}. Nor does the transformers backend run it: {error}") from error
        self.spec = self._model.spec
        only = f"{lack}. Only the transformers backend runs this model"
        if backend not in ("auto", "transformers"):
            raise UnsupportedError(f"{only}; leave out --backend {backend}")
        if weights:
            raise RequestError(f"{only}, and only as it is stored; leave out --weights", "weights")
        if drafter not in (None, NONE):
            raise RequestError(f"{only}, and without speculation; leave the drafter out", "drafter")

    def build(self, source: Source, context: int, progress: Progress | None) -> tuple[Backend, list[str]]:
        """The backend, and notes on it."""
        files = sorted({stored.file for stored in list_tensors(source).values()})
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if progress:
            progress("Loading weights", 0, 1)
        model, unused = self._model.load(files, device, getattr(torch, working_dtype(self.spec.dtype, device)))
        if progress:
            progress("Loading weights", 1, 1)
        notes = [
            f"Running on transformers, since the kernel lacks something of this model: {self._lack}. That is slow: "
            "Python launches each operation, and there is no speculation, batching or prefix cache."
        ]
        if unused:
            notes.append(f"transformers has no use for {len(unused)} of the stored tensors, such as {unused[0]}.")
        return TransformersBackend(model, context, device), notes
