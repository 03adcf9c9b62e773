"""What a GGUF file says of itself."""

from dataclasses import dataclass
from pathlib import Path

from ...errors import ModelError
from ...model.config import Config, fetch_again
from ..safetensors_io import Stored


@dataclass(frozen=True)
class Header:
    file: Path
    metadata: Config
    tensors: dict[str, Stored]  # Their shapes count weights, rows first, and their dtypes are ggml's, such as Q4_K.

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def check_whole(self) -> None:
        """Only once the file is on this machine."""
        size = self.file.stat().st_size
        if size < (end := max((stored.start + stored.size for stored in self.tensors.values()), default=0)):
            raise ModelError(f"{self.file} is cut off: it has {size:,} bytes of {end:,}; {fetch_again(self.file)}")


def inconsistent(file: Path, problem: str) -> ModelError:
    return ModelError(f"{file} is inconsistent: {problem}; download or convert it again")
