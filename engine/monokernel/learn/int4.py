"""One run of `quantise`: the model writes a sample, is quantised against it, and is kept for `--weights int4`."""

from pathlib import Path
from random import Random

import torch
from torch import Tensor

from ..backends.failures import explain
from ..backends.pytorch.backend import device_name, working_dtype
from ..errors import ModelError, MonokernelError
from ..files import check_writable
from ..model.config import Config
from ..model.families import read_spec
from ..options import Progress
from ..quantise.at_load import quantise
from ..quantise.mix import choose_mix
from ..quantise.on_text import quantise_on_text
from ..quantise.sensitivity import estimate_divergences
from ..weights.hub import locate
from ..weights.int4_store import describe_mix, file_for
from .graph import Graphed
from .plan import free_bytes
from .scripts import Scriptwriter
from .subject import Subject, open_subject
from .target import BatchedModel
from .writer import CONVERSATION, TOKEN, Writer

TOKENS = {"cuda": 196_608, "cpu": 15_360}  # Of the sample, at most.
_RANKING_TEXTS = {"cuda": 32, "cpu": 10}  # Of its conversations, those by which the matrices are ranked.
_LENGTH = 384  # Of a conversation, at most.


def calibrate_int4(model: str, revision: str | None, progress: Progress) -> str:
    """Returns what it did, in words."""
    source = locate(model, progress, revision)
    spec = read_spec(Config.read(source.folder / "config.json"))
    if spec.experts:
        raise ModelError(f"{model} has experts, which are not calibrated; --weights int4 quantises them as they load")
    if spec.format:
        raise ModelError(f"{model} is already {spec.format}; use the BF16 or FP16 release")
    subject, file = open_subject(model, None, progress, source.commit), file_for(source)
    _make_room(file)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    narrow = torch.float16 if subject.stored.spec.dtype == "float16" else torch.bfloat16
    try:
        texts = _write_sample(subject, device, progress)
        ranking = [text for text in texts if len(text) > 1][: _RANKING_TEXTS[device.type]]
        mix = choose_mix(subject.stored.spec, estimate_divergences(subject.stored, ranking, progress))
        capture = Graphed if device.type == "cuda" else None
        quantise_on_text(subject.stored, mix, texts, narrow, progress, capture).save(file)
    except Exception as error:
        raise explain(error, has_context=False)  # noqa: B904 - explain() sets the cause
    return (
        f"Quantised {model} against {sum(map(len, texts)):,} tokens of its own text, with PyTorch on "
        f"{device_name(device)}: {describe_mix(mix, subject.stored.spec)}. "
        f"Saved in {file}; --weights int4 finds it by itself."
    )


def _make_room(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MonokernelError(f"Can't make the folder {file.parent}: {error.strerror}") from None
    check_writable(file)


def _write_sample(subject: Subject, device: torch.device, progress: Progress) -> list[Tensor]:
    """Whole conversations. A model that is too large for the device writes them in plain 4 bits."""
    spec, free = subject.stored.spec, free_bytes(device)
    dtype = getattr(torch, working_dtype(spec.dtype, device) if device.type == "cuda" else "float32")
    packed = spec.parameters * dtype.itemsize > free // 2
    model = BatchedModel(quantise(subject.stored, "int4" if packed else None), device, dtype, packed, progress)
    length = min(_LENGTH, spec.max_positions)
    # Calibration holds two FP32 residuals for each token, in up to an eighth of the free memory.
    tokens = min(TOKENS[device.type], max(length, free // 8 // (8 * spec.hidden)))
    a_slot = spec.cached_values * length * dtype.itemsize + 4 * spec.state_values + 16 * spec.vocab
    slots = max(1, min(tokens // length, free // 8 // a_slot))

    torch.manual_seed(0)
    scriptwriter = Scriptwriter(subject.codec, Random(0))
    first, later = (scriptwriter.write(count, length // 3) for count in (slots, 8 * (tokens // length)))
    last, steps = [len(spec.layers) - 1], []
    writer = Writer(model, subject.codec.tokenizer, subject.eos, first, later, last, length=length, shared=0)
    for step in range(tokens // slots):
        steps.append(writer.step()[1].clone())
        progress("Writing a sample", step + 1, tokens // slots)

    opening, texts = steps[0].new_tensor(first[0].steps[:1]), []
    for records in torch.stack(steps, 1):  # Each holds the token that follows its position.
        lengths = records[:, CONVERSATION].unique_consecutive(return_counts=True)[1].tolist()
        texts += [torch.cat([opening, each[:-1]]) for each in torch.split(records[:, TOKEN], lengths)]
    return texts
