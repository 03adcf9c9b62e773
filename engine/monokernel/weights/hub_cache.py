"""One model's part of the Hugging Face cache, in the layout that every client of the Hub shares."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ..errors import MonokernelError
from ..files import read_text, write_whole

COMMIT = re.compile(r"[0-9a-f]{40}")


class RepoCache:
    """A cache that can't be written, such as a read-only mount, still serves what it has."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        self.name = name
        self._root = Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        """None unless that commit's config.json, or a GGUF file of it, is here."""
        commit = revision if COMMIT.fullmatch(revision) else self._pointed_at(revision)
        if not COMMIT.fullmatch(commit):
            return None
        folder = self.snapshot(commit)
        return commit if os.path.isfile(folder / "config.json") or any(folder.rglob("*.gguf")) else None

    def point(self, revision: str, commit: str) -> None:
        """From now on, this branch or tag means this commit when offline."""
        if commit not in (revision, self._pointed_at(revision)):
            _try_to_write(self._root / "refs" / revision, commit)

    def known_absent(self, commit: str, file: str) -> bool:
        """Whether the commit was seen to have no such file, as opposed to its never having been fetched."""
        return os.path.exists(self._root / ".no_exist" / commit / file)

    def record_absent(self, commit: str, file: str) -> None:
        if not self.known_absent(commit, file):
            _try_to_write(self._root / ".no_exist" / commit / file, "")

    def hint(self, but: str | None = None) -> str:
        """To end a message: the commits that have weights here."""
        commits = sorted({path.parent.name for path in self._root.glob("snapshots/*/*.safetensors")} - {but})
        return f". The cache has weights for --revision {' and '.join(commits)}" if commits else ""

    def _pointed_at(self, revision: str) -> str:
        try:
            return read_text(self._root / "refs" / revision, 100).strip()
        except MonokernelError:
            return ""


def _try_to_write(path: Path, text: str) -> None:
    with suppress(OSError, MonokernelError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text)
