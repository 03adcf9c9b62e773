"""Runs one race without a page, and saves it."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import RequestError
from ...files import check_writable
from ...options import Progress
from .abort import Abort
from .results import Race
from .servers import ServerLane
from .track import MAX_TOKENS, PROMPT, Track

log = logging.getLogger(__name__)


def record(
    output: Path,
    *,
    model: str | Path | None = None,
    revision: str | None = None,
    name: str | None = None,
    prompt: str | None = None,
    max_tokens: int = MAX_TOKENS,
    servers: Sequence[str] = (),
    progress: Progress | None = None,
    drafter: str | Path | None = None,
    without: Sequence[str] = (),
) -> Race:
    """`name` labels the model. Without it a folder goes by its last part, so that no local path is recorded."""
    lanes = [ServerLane.parse(spec) for spec in servers]
    check_writable(output)
    for field, text in {"prompt": prompt, "name": name}.items():
        if any("\ud800" <= character <= "\udfff" for character in text or ""):
            raise RequestError(f"The {field} is not UTF-8 text; check the terminal's or the script's encoding", field)
    if name is None and model is not None and os.path.isdir(folder := os.path.expanduser(model)):
        name = Path(folder).resolve().name
    from ...runtime.engine import Engine  # Late, so that the port can answer before torch is imported.

    def show(event: dict[str, Any]) -> None:
        if progress and event["type"] == "stage":
            progress(f"{track.lanes[event['lane']].name}: {event['stage']}", event["done"], event["total"])

    engine = Engine.load(model, progress=progress, revision=revision, drafter=drafter)
    with engine, closing(Track(engine, model, lanes, without)) as track:
        for reason in track.absent:
            log.warning("Not racing: %s.", reason)
        race = track.race(track.request(prompt or PROMPT, max_tokens), show, Abort())
    race = replace(race, model=name or race.model)
    race.save(output)
    return race
