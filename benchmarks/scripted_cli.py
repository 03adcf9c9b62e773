"""The command line, with a backend that makes RATE tokens/s and needs no prefill: scripted_cli.py RATE COMMAND...

The model's own tokenizer and template stay, so what remains to be measured is everything around the device.
"""

import itertools
import sys
from typing import Any
from unittest.mock import patch

from monokernel import backends, cli
from monokernel.weights import Weights
from tests.support.scripted import ScriptedBackend

WORDS = range(1000, 1100)  # Ordinary text in any real vocabulary.


def build(name: str, weights: Weights, context: int, progress: object) -> tuple[Any, None]:
    return ScriptedBackend(lambda job: itertools.cycle(WORDS), rate=float(sys.argv[1]), context=context), None


if __name__ == "__main__":
    with patch.object(backends, "build", build):
        sys.exit(cli.main(sys.argv[2:]))
