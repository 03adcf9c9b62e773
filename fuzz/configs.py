"""Fuzzes the readers of config.json and generation_config.json, and the calculator behind them.

    python -m fuzz.configs -max_total_time=600 -timeout=10

Anything but a result or a MonokernelError is a fault, and so is a result or a message that can't be sent as JSON.
"""

import json
import math
import sys
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import torch  # noqa: F401 - before the block below, which would instrument it

with atheris.instrument_imports(include=["monokernel"]):
    import monokernel
    from monokernel.errors import MonokernelError
    from monokernel.estimate import report
    from monokernel.estimate.calculator import Calculator
    from monokernel.estimate.measurements import read_rows
    from monokernel.estimate.subjects import of_config
    from monokernel.gpus import CARDS
    from monokernel.model.config import Config
    from monokernel.model.families import FAMILIES, read_spec
    from monokernel.model.generation_config import Defaults

from tests.support.checkpoints import MXFP4, ROUTED, TINY
from tests.weights.writers import WRITERS

from .values import edit, words_in

_PACKAGE = Path(monokernel.__file__).parent
WORDS = words_in([*_PACKAGE.glob("model/**/*.py"), *_PACKAGE.glob("estimate/*.py")])
ROPES = [
    None,
    {"rope_type": "linear", "factor": 2},
    {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4},
    {"rope_type": "yarn", "factor": 4, "beta_fast": 32, "mscale": 1, "mscale_all_dim": 1, "rope_theta": 1e4},
]
SCHEMES = [None, None, None, MXFP4, *(writer.config for writer in WRITERS.values())]
CALCULATOR = Calculator(read_rows())


def run(raw: bytes) -> None:
    data = atheris.FuzzedDataProvider(raw)
    family = data.PickValueInList([*FAMILIES, "gemma3", "deepseek_v4"])
    values = TINY | ROUTED.get(family, {}) | {"model_type": family, "hidden_size": 256, "head_dim": 64}
    values |= deepcopy({"rope_scaling": data.PickValueInList(ROPES)})
    values |= deepcopy({"quantization_config": data.PickValueInList(SCHEMES)})
    for _ in range(data.ConsumeIntInRange(1, 6)):
        edit(data, values, WORDS)
    text = json.dumps(values).encode()
    if data.ConsumeIntInRange(0, 15) == 15:
        cut = data.ConsumeIntInRange(0, len(text))
        text = text[:cut] + data.ConsumeBytes(8) + text[cut + data.ConsumeIntInRange(0, 8) :]
    PATH.write_bytes(text)
    message = ""
    try:
        read(data)
    except MonokernelError as error:
        message = str(error)
    assert len(message.encode()) < 2000


def read(data: atheris.FuzzedDataProvider) -> None:
    config = Config.read(PATH)
    with suppress(MonokernelError):
        Defaults.read(PATH.parent)
    with suppress(MonokernelError):
        for rope in read_spec(config).ropes:
            assert all(math.isfinite(each) and 0 <= each < 1e20 for each in (*rope.frequencies, rope.scale))
    subject, card = of_config("fuzzed", config), data.PickValueInList(list(CARDS))
    estimate = CALCULATOR.estimate(subject, card, weights=data.PickValueInList([None, "fp8", "int4"]))
    json.dumps(asdict(estimate), allow_nan=False, ensure_ascii=False).encode()
    report.as_text(estimate).encode()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        PATH = Path(folder, "config.json")
        atheris.Setup(sys.argv, run)
        atheris.Fuzz()
