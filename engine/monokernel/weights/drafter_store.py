"""Where drafters are kept, by the identity of their model, and which one an engine gets."""

import hashlib
import os
from pathlib import Path

from ..errors import ModelError, RequestError
from ..model.config import Config
from ..model.drafter import read_drafter_spec
from ..model.spec import ModelSpec
from ..options import Progress
from .base import Weights
from .drafter import DrafterWeights
from .drafter_files import CONFIG, read_drafter, read_origin
from .hub import Source, locate
from .mtp import has_mtp, read_mtp
from .safetensors_io import list_tensors

NONE = "none"
SHIPPED = Path(__file__).parent / "drafters"  # Laid out as the store is.
_SAMPLED_TENSORS, _SAMPLED_BYTES = 64, 4096


def store() -> Path:
    if chosen := os.environ.get("MONOKERNEL_DRAFTERS"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monokernel" / "drafters"


def model_identity(source: Source) -> str:
    """A digest of samples of the stored weights: a copy, a new name or other shards keep it, and tuning changes it."""
    tensors, digest = list_tensors(source), hashlib.sha256()
    # Norms would not do: many fine-tunes leave them as they are.
    names = sorted(name for name, stored in tensors.items() if len(stored.shape) > 1)
    for name in names[:: -(-len(names) // _SAMPLED_TENSORS) or 1]:
        stored = tensors[name]
        with stored.file.open("rb") as file:
            file.seek(stored.start)
            digest.update(f"{name}{stored.shape}".encode() + file.read(min(stored.size, _SAMPLED_BYTES)))
    return digest.hexdigest()[:16]


def stored_drafter(identity: str) -> Path | None:
    """The user's own comes before the one that we ship."""
    return next((root / identity for root in (store(), SHIPPED) if os.path.isfile(root / identity / CONFIG)), None)


class DrafterChoice:
    """What `drafter=` or `--drafter` asks for. Making it checks all that needs no weights, so before any download."""

    def __init__(
        self, choice: str | Path | None, target: ModelSpec, drafts: bool = True, progress: Progress | None = None
    ) -> None:
        """`drafts` is whether the engine will speculate."""
        if choice is not None and (not isinstance(choice, str | Path) or not str(choice).strip()):
            raise RequestError(f"drafter is {choice!r}; give a folder, a Hugging Face name or {NONE!r}", "drafter")
        self._name, self._automatic = str(choice), choice is None and drafts
        self._source: Source | None = None
        self.note: str | None = None
        if choice is not None and choice != NONE:
            if not drafts:
                raise RequestError("A drafter needs speculation, which is off here; leave the drafter out", "drafter")
            self._source = locate(choice, progress)
            read_drafter_spec(Config.read(self._source.folder / CONFIG), target)

    def load(self, model: Source, stored: Weights, mtp: bool = False) -> DrafterWeights | None:
        """`stored` is the model before any quantising at load: all its formats share one drafter.

        `mtp` is whether the backend can draft with the model's own MTP layer.
        """
        if self._source:
            drafter = load_drafter(self._source, self._name, stored, model_identity(model))
            self._source.mark_whole()
            return drafter
        if not self._automatic:
            return None
        if not (folder := stored_drafter(identity := model_identity(model))):
            return self._own_layer(model, stored, mtp) if has_mtp(model, stored.spec) else None
        try:
            name = "the built-in drafter" if folder.parent == SHIPPED else str(folder)
            return load_drafter(Source(folder), name, stored, identity)
        except ModelError as error:
            fix = f"`monokernel learn --fresh` replaces it, and --drafter {NONE} runs without it"
            raise ModelError(f"This model's drafter can't be used: {error}. {fix}") from None

    def _own_layer(self, model: Source, stored: Weights, usable: bool) -> DrafterWeights | None:
        if not usable:
            self.note = "The model's MTP layer is not loaded: without the kernel, only a small dense model drafts."
            return None
        try:
            return read_mtp(model, stored)
        except ModelError as error:  # The model runs as well without it.
            self.note = f"The model's MTP layer can't be used as its drafter: {error}."
            return None


def load_drafter(source: Source, name: str, target: Weights, identity: str) -> DrafterWeights:
    origin = read_origin(Config.read(source.folder / CONFIG))
    if origin and origin.identity != identity:
        raise ModelError(f"{name} was learnt for {origin.model}, whose weights are not this model's")
    return read_drafter(source, name, target)
