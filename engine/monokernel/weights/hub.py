"""Finds a model's files: in a folder, on the Hugging Face Hub, or in the Hub's cache when offline."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from ..errors import ModelError, RequestError
from ..files import too_large
from ..model.config import size_limit
from ..options import Progress
from .download_meter import Meter
from .gguf.choice import choose, models_among
from .hub_cache import COMMIT, RepoCache

if TYPE_CHECKING:
    from .base import Weights
    from .safetensors_io import Stored

# A model loads without these, and then answers otherwise than its authors meant.
_DEFAULTS_IN = {
    "generation_config.json": "sampling defaults and end tokens",
    "tokenizer_config.json": "chat template and end token",
}


class Source:
    """A folder that holds the model. For a Hub model, files appear in it as they are fetched."""

    def __init__(self, folder: Path, commit: str | None = None) -> None:
        self.folder, self.commit = folder, commit
        self.path = folder  # `locate` finds the very same model there.
        self.notes: list[str] = []  # What the user should be told about these files.

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def names(self) -> list[str]:
        """Of its files. Large models' parts are often one folder down."""
        return [path.relative_to(self.folder).as_posix() for depth in ("*", "*/*") for path in self.folder.glob(depth)]

    def peek(self, name: str, length: int) -> bytes | None:
        """The first bytes of a file that is yet to be fetched. None where the folder has it."""
        return None

    def tensors(self) -> "dict[str, Stored] | None":
        """None where they are in safetensors files."""
        return None

    def weights(self) -> "Weights | None":
        """As `tensors`."""
        return None

    def fetch(self, patterns: Sequence[str], stage: str) -> None:
        """Make sure that the folder has the model's files that match, where the model has them."""

    def mark_whole(self) -> None:
        """Every file has been fetched and checked, so the model's name may lead to them when offline."""

    def hint(self) -> str:
        """To end a message that the weights are missing."""
        return ""


def locate(model: str | Path, progress: Progress | None = None, revision: str | None = None) -> Source:
    """Downloads a config or a GGUF header at most, so that a model we can't run is refused before its weights come.

    A Hub name is resolved to one commit here, and every file comes from that commit.
    """
    if not isinstance(model, str | Path):
        raise RequestError(f"model is {model!r}; give a Hugging Face name (owner/model) or a folder", "model")
    if not str(model).strip():
        raise ModelError("The model's name is empty; give a Hugging Face name (owner/model) or a folder")
    if revision is not None and not _is_revision(revision):
        raise RequestError(f"revision is {revision!r}; give a branch, a tag or a commit", "revision")
    name, tag = str(model), None
    try:
        if not Path(name).expanduser().exists() and (tagged := re.fullmatch(r"(..+):([^:/][^:]*)", name)):
            name, tag = tagged.groups()
        path = Path(name).expanduser()
        is_folder, is_file = path.is_dir(), path.exists() and not path.is_dir()
        if is_file and (tag or not _is_gguf(path)):
            raise ModelError(f"{path} is a file; give the folder that holds config.json, or a GGUF file alone")
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{model} can't be opened: {error}") from None
    if (is_folder or is_file) and revision is not None:
        kind = "folder" if is_folder else "file"
        raise RequestError(f"{path} is a {kind}, and only a Hugging Face name has revisions; leave it out", "revision")
    if is_file:
        return _gguf(Source(path.parent), path.name)
    if not is_folder and not tag and name.lower().endswith(".gguf"):
        raise ModelError(f"There is no file {path}. For one on the Hugging Face Hub, give owner/model:{path.name}")
    files = Source(path) if is_folder else _locate_on_hub(name, revision or "main", progress, tag)
    if tag or (not files.has("config.json") and models_among(files.names())):
        place = f"The cache of {name}" if isinstance(files, _CachedSource) else name
        return _gguf(files, choose(files.names(), tag, place))
    return files


def _is_gguf(path: Path) -> bool:
    """Ollama's have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _gguf(files: Source, name: str) -> Source:
    try:
        from .gguf.source import GgufSource
    except ModuleNotFoundError as error:
        raise ModelError(f"{name} is a GGUF file, which needs {error.name}; run `pip install gguf`") from None
    return GgufSource(files, name)


def _is_revision(revision: object) -> bool:
    """It becomes a path in the cache."""
    if not isinstance(revision, str) or len(revision) > 200 or not revision.isprintable():
        return False
    return ".." not in revision and all(re.fullmatch(r"[^\s\\:.][^\s\\:]*", part) for part in revision.split("/"))


def _locate_on_hub(name: str, revision: str, progress: Progress | None, tag: str | None) -> Source:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        hub.hf_hub_url(name, "config.json")  # Checks the name's form.
    except errors.HFValidationError:
        raise ModelError(f"{name} is neither a folder nor a Hugging Face name (owner/model)") from None
    cache = RepoCache(name)
    cached = cache.commit_of(revision)
    try:
        found = hub.model_info(name, revision=revision, files_metadata=True, timeout=10)
        if not found.sha or not COMMIT.fullmatch(found.sha):
            raise ValueError("its answer names no commit")
        sizes = {file.rfilename: file.size or 0 for file in found.siblings or []}
        if "config.json" not in sizes and not models_among(sizes):
            raise ModelError(f"{name} has no config.json and no GGUF file; use a release of the whole model, not LoRA")
        source = _HubSource(cache, revision, found.sha, sizes, progress)
        if "config.json" in sizes and not tag:
            source.download(["config.json"], "", None)
    except ModelError:
        raise
    except Exception as error:  # The HTTP library, and so its errors, differs between the Hub client's versions.
        if cached is None:
            raise ModelError(f"{name} {_why_not(error, name, revision)}{cache.hint()}") from error
        fallback = _CachedSource(cache, cached)
        if not isinstance(error, errors.OfflineModeIsEnabled) and cached != revision:
            fallback.notes.append(f"The Hugging Face Hub did not serve {name}, so this is its cached {cached[:7]}.")
        return fallback
    if cached is None:  # There is no earlier commit to lose.
        cache.point(revision, found.sha)
    return source


def _why_not(error: Exception, name: str, revision: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated; accept its licence at https://huggingface.co/{name} and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is neither a folder nor a model on the Hugging Face Hub; if it is private, run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no branch, tag or commit {revision}"
    at = "" if revision == "main" else f" at {revision}"
    return f"is not a folder, is not cached{at}, and can't be fetched from the Hugging Face Hub: {_brief(error)}"


class _CachedSource(Source):
    """What an earlier download left, which may not be all."""

    def __init__(self, cache: RepoCache, commit: str) -> None:
        super().__init__(cache.snapshot(commit), commit)
        self._cache, self._commit = cache, commit

    def fetch(self, patterns: Sequence[str], stage: str) -> None:
        for file, settings in _DEFAULTS_IN.items():
            if file in patterns and not self.has(file) and not self._cache.known_absent(self._commit, file):
                self.notes.append(
                    f"The cache has no {file} for {self._cache.name}, so its {settings} may not be its authors'; "
                    "load it once with the Hub in reach."
                )

    def hint(self) -> str:
        return f". Only the cache could be read, since the Hub is out of reach{self._cache.hint(but=self._commit)}"


class _HubSource(Source):
    def __init__(
        self, cache: RepoCache, revision: str, commit: str, sizes: Mapping[str, int], progress: Progress | None
    ) -> None:
        super().__init__(cache.snapshot(commit), commit)
        self._cache, self._name, self._revision, self._commit = cache, cache.name, revision, commit
        self._sizes, self._progress = sizes, progress

    def has(self, name: str) -> bool:
        return name in self._sizes

    def names(self) -> list[str]:
        return list(self._sizes)

    def peek(self, name: str, length: int) -> bytes | None:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        if os.path.exists(self.folder / name) and not self._is_cut_off(name):
            return None
        url, start = hf_hub_url(self._name, name, revision=self._commit), bytearray()
        headers = build_hf_headers() | {"Range": f"bytes=0-{length - 1}"}
        try:
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response:
                response.raise_for_status()
                chunks = response.iter_bytes()
                while len(start) < length and (chunk := next(chunks, b"")):  # A mirror may ignore the range.
                    start += chunk
        except Exception as error:
            raise ModelError(f"Downloading {name} of {self._name} failed: {_brief(error)}") from error
        return bytes(start)

    def fetch(self, patterns: Sequence[str], stage: str) -> None:
        for file in _DEFAULTS_IN:
            if file in patterns and not self.has(file):
                self._cache.record_absent(self._commit, file)
        wanted = [file for file in self._sizes if any(fnmatchcase(file, pattern) for pattern in patterns)]
        try:
            self.download(wanted, stage, self._progress)
        except ModelError:
            raise
        except Exception as error:
            file = next((file for file in wanted if not (self.folder / file).exists()), "a cut-off file")
            hint = self._cache.hint(but=self._commit)
            raise ModelError(f"Downloading {file} of {self._name} failed: {_brief(error)}{hint}") from error

    def mark_whole(self) -> None:
        self._cache.point(self._revision, self._commit)

    def download(self, files: Sequence[str], stage: str, progress: Progress | None) -> None:
        """Always by commit: given a branch, the client would move the cache's pointer before it had the file."""
        from huggingface_hub import hf_hub_download

        for file in files:
            if not _is_weights(file) and self._sizes[file] > size_limit(file):
                raise ModelError(too_large(f"{file} of {self._name}", size_limit(file)))
        cut_off = set(filter(self._is_cut_off, files))
        missing = [file for file in files if file in cut_off or not (self.folder / file).exists()]
        meter = Meter(stage, {file: self._sizes[file] for file in missing}, progress)
        for file in missing:
            path = hf_hub_download(
                self._name, file, revision=self._commit, force_download=file in cut_off, tqdm_class=meter.bar(file)
            )
            size = Path(path).stat().st_size
            meter.update(file, size, size)

    def _is_cut_off(self, file: str) -> bool:
        """People edit configs and templates in the cache, so a short one must also be the start of the true one."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        path = self.folder / file
        with suppress(Exception):  # Without the Hub's word on it, a file stays, and is checked as it is read.
            held = path.stat().st_size
            size = self._sizes[file] or get_hf_file_metadata(hf_hub_url(self._name, file, revision=self._commit)).size
            if held >= (size or 0):
                return False
            if _is_weights(file):
                return True
            with TemporaryDirectory() as scratch:
                silent = Meter("", {file: 0}, None).bar(file)
                true = hf_hub_download(self._name, file, revision=self._commit, cache_dir=scratch, tqdm_class=silent)
                return Path(true).read_bytes().startswith(path.read_bytes())
        return False


def _is_weights(file: str) -> bool:
    return file.lower().endswith((".safetensors", ".gguf"))


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
