"""The model that a drafter is learnt for."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import UnsupportedError
from ..model.config import Config
from ..model.families import read_spec
from ..model.generation_config import Defaults
from ..options import Progress
from ..quantise.at_load import check_format, quantise
from ..text.codec import FILES, Codec
from ..weights.base import Weights
from ..weights.drafter_files import Origin
from ..weights.drafter_store import model_identity
from ..weights.hub import locate
from ..weights.quantised_checkpoint import open_checkpoint


@dataclass(frozen=True)
class Subject:
    origin: Origin
    stored: Weights
    weights: Weights  # As they will run.
    codec: Codec
    eos: frozenset[int]


def open_subject(
    model: str | Path,
    format: str | None = None,
    progress: Progress | None = None,
    revision: str | None = None,
    name: str | None = None,
) -> Subject:
    """`name` is what its drafter's config calls it."""
    source = locate(model, progress, revision)
    spec = read_spec(Config.read(source.folder / "config.json"))
    if spec.lanes:
        raise UnsupportedError("`learn` does not run a model with lanes, such as Laneformer; n-gram drafts need none")
    check_format(format, spec.layer_format)
    source.fetch([*FILES, "generation_config.json"], "Downloading the tokenizer")
    codec, stored = Codec(source.folder), open_checkpoint(source)
    eos = Defaults.read(source.folder).eos | codec.eos
    return Subject(Origin(name or str(model), model_identity(source)), stored, quantise(stored, format), codec, eos)
