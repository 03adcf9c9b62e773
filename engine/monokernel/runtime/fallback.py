"""Loads a model in transformers' own class: one that we don't implement, or one of ours as a baseline."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from ..backends.base import Backend
from ..backends.baselines.transformers import NOT_INSTALLED, TransformersBackend
from ..backends.pytorch.backend import working_dtype
from ..errors import BackendError, ModelError, RequestError, UnsupportedError
from ..model.config import Config
from ..model.features import features
from ..model.spec import ModelSpec
from ..options import Progress
from ..weights.drafter_store import NONE
from ..weights.hub import Source
from ..weights.safetensors_io import list_tensors

if TYPE_CHECKING:  # It imports transformers.
    from ..backends.baselines.pretrained import Pretrained


class Fallback:
    """Making one checks all that needs no weights, so before any download."""

    def __init__(
        self, config: Config, lack: str, backend: str, weights: str | None, drafter: object, ours_only: str | None
    ) -> None:
        """`lack` is what we don't implement of this model, and `ours_only` an option that needs our backends."""
        lack = lack.rstrip(".")
        # A server's visitors see the note, so it names no folder.
        self._lack = lack.replace(config.source, "config.json").partition("; ")[0]
        if find_spec("transformers") is None:
            raise UnsupportedError(f"{lack}. Other models run, slowly, through transformers, but {NOT_INSTALLED}")
        from ..backends.baselines.pretrained import Pretrained

        try:
            self._model = Pretrained(config)
        except ModelError as error:
            raise UnsupportedError(f"{lack}. Nor does the transformers backend run it: {error}") from error
        self.spec = self._model.spec
        only = f"{lack}. Only the transformers backend runs this model"
        if ours_only:
            raise UnsupportedError(f"{only}; leave out {ours_only}")
        if backend not in ("auto", "transformers"):
            raise UnsupportedError(f"{only}; leave out --backend {backend}")
        if weights:
            raise RequestError(f"{only}, and only as it is stored; leave out --weights", "weights")
        if drafter not in (None, NONE):
            raise RequestError(f"{only}, and without speculation; leave the drafter out", "drafter")

    def build(self, source: Source, context: int, progress: Progress | None) -> tuple[Backend, str]:
        """The backend, and a note on it."""
        backend, note = _build(self._model, source, context, progress)
        why = (
            f"Running on transformers, since the kernel lacks what this model needs ({self._lack}). That is slow: "
            "Python launches each operation, and there is no speculation, batching or prefix cache."
        )
        return backend, f"{why} {note}" if note else why


def needs_own_class(backend: str, source: Source, spec: ModelSpec) -> bool:
    """As a baseline, transformers is given our tensors where it can be, since only those may be quantised or GGUF's."""
    if backend != "transformers" or not features(spec) or spec.lanes or find_spec("transformers") is None:
        return False
    return not (spec.format or spec.widened_from) and source.tensors() is None


def build_baseline(
    config: Config, source: Source, context: int, progress: Progress | None
) -> tuple[Backend, str | None]:
    from ..backends.baselines.pretrained import Pretrained

    try:
        return _build(Pretrained(config), source, context, progress)
    except ModelError as error:
        raise BackendError(f"The transformers backend can't run this model: {error}") from error


def _build(model: "Pretrained", source: Source, context: int, progress: Progress | None) -> tuple[Backend, str | None]:
    files = sorted({stored.file for stored in list_tensors(source).values()})
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if progress:
        progress("Loading weights", 0, 1)
    loaded, unused = model.load(files, device, getattr(torch, working_dtype(model.spec.dtype, device)))
    if progress:
        progress("Loading weights", 1, 1)
    note = f"transformers has no use for {len(unused)} of the stored tensors, such as {unused[0]}." if unused else None
    return TransformersBackend(loaded, context, device), note
