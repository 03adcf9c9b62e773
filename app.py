"""Starts the playground. It takes the options of `monokernel serve`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "engine"))

from monokernel.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
