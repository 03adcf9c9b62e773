"""What `--kv fp8` costs on long code: perplexity, KL divergence and top-1 agreement, against the 16-bit cache.

Usage: python benchmarks/kernel/kv_quality.py [--model M] [--files N] [--tokens N]
The code is the start of the largest modules in this Python's standard library. Both caches serve one copy of the
model, through the reference's forward pass in the model's own dtype.
"""

import argparse
import platform
import sysconfig
from collections.abc import Iterator
from copy import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from monokernel.backends.pytorch.backend import device_name, working_dtype
from monokernel.model.kv import with_kv
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.checkpoint import Checkpoint
from monokernel.weights.hub import locate

CHUNK = 500


def passages(tokenizer: Tokenizer, files: int, tokens: int) -> Iterator[tuple[str, list[int]]]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"), key=lambda path: -path.stat().st_size)
    for path in modules[:files]:
        yield path.name, tokenizer.encode(path.read_text(encoding="utf-8"), add_special_tokens=False).ids[: tokens + 1]


def log_probabilities(model: Model, ids: Tensor) -> Iterator[Tensor]:
    cache = model.embedding.new_zeros(cache_shape(model.spec, len(ids)))
    for index, chunk in enumerate(ids.split(CHUNK)):
        yield model.logits(model.forward(chunk, cache, index * CHUNK)).log_softmax(-1)


@torch.inference_mode()
def compare(model: Model, ids: Tensor) -> Tensor:
    """For each position: the loss with 16 bits and with FP8, the KL divergence, and whether the best tokens agree."""
    narrow, rows = copy(model), []
    narrow.spec = with_kv(model.spec, "fp8")
    both = (log_probabilities(each, ids[:-1]) for each in (model, narrow))
    for following, exact, rounded in zip(ids[1:].split(CHUNK), *both, strict=True):
        losses = [F.nll_loss(each, following, reduction="none") for each in (exact, rounded)]
        divergence = F.kl_div(rounded, exact, reduction="none", log_target=True).sum(-1)
        rows.append(torch.stack([*losses, divergence, exact.argmax(-1) == rounded.argmax(-1)], 1))
    return torch.cat(rows)


def show(name: str, rows: Tensor) -> None:
    (exact, rounded), (divergence, agreement) = rows.mean(0)[:2].exp().tolist(), rows.mean(0)[2:].tolist()
    figures = f"{exact:9.4f}{rounded:9.4f}{rounded / exact - 1:+9.2%}{divergence:9.4f}{agreement:9.1%}"
    print(f"{name:24}{len(rows):8,}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--files", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=8000, help="from each file")
    args = parser.parse_args()

    device, source = torch.device("cuda" if torch.cuda.is_available() else "cpu"), locate(args.model)
    source.fetch(["tokenizer.json"], "Downloading the tokenizer")
    weights = Checkpoint(source)
    dtype = working_dtype(weights.spec.dtype, device)
    model = Model(weights, device, getattr(torch, dtype), args.tokens)
    print(f"{args.model} in {dtype}, PyTorch on {device_name(device)}, Python {platform.python_version()}'s modules")
    print(f"{'Perplexity of':24}{'Tokens':>8}{'16 bits':>9}{'FP8':>9}{'Change':>9}{'KL':>9}{'Top-1':>9}")
    texts = []
    for name, ids in passages(Tokenizer.from_file(str(source.folder / "tokenizer.json")), args.files, args.tokens):
        texts.append(compare(model, torch.tensor(ids, device=device)))
        show(name, texts[-1])
    show("All", torch.cat(texts))
    show("Their first quarters", torch.cat([rows[: len(rows) // 4] for rows in texts]))
    show("Their last quarters", torch.cat([rows[-(len(rows) // 4) :] for rows in texts]))


if __name__ == "__main__":
    main()
