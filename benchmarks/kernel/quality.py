"""What each weight format costs: perplexity on code, KL divergence from the 16-bit model, and top-1 agreement with it.

Usage: python benchmarks/kernel/quality.py [--model M] [--files N] [--tokens N] [--brief]
The code is the middle of the largest modules in this Python's standard library. All arithmetic is FP32, so only the
weights differ. Exits with 1 if int4 does not beat plain rounding in perplexity and agreement.
"""

import argparse
import math
import platform
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from monokernel.backends.pytorch.backend import device_name
from monokernel.model.precision import format_name
from monokernel.options import CPU_MODEL
from monokernel.quantise.at_load import quantise
from monokernel.reference.model import Model, cache_shape
from monokernel.weights.base import MATRICES
from monokernel.weights.checkpoint import Checkpoint
from monokernel.weights.formats.int4 import round_to_nearest
from monokernel.weights.hub import Source, locate
from monokernel.weights.int4_store import find_int4

PLAIN = "int4 by plain rounding"


def passages(tokenizer: Tokenizer, files: int, tokens: int) -> Iterator[list[int]]:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"), key=lambda path: -path.stat().st_size)
    for path in modules[:files]:
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        yield tokenizer.encode("".join(lines[len(lines) // 2 :]), add_special_tokens=False).ids[: tokens + 1]


def models(source: Source, device: torch.device, context: int, brief: bool) -> Iterator[tuple[str, Model]]:
    """The unquantised one comes first."""
    weights = Checkpoint(source)
    stored = torch.float16 if weights.spec.dtype == "float16" else torch.bfloat16

    def load(format: str | None) -> Model:
        return Model(quantise(weights, format), device, torch.float32, context)

    def rounded(matrix: Tensor) -> Tensor:
        return round_to_nearest(matrix.to(stored)).dequantise().float()

    yield weights.spec.dtype, load(None)
    if not brief:
        yield "fp8", load("fp8")
    if calibrated := find_int4(source, weights):
        yield f"{format_name(calibrated.spec)}, calibrated", Model(calibrated, device, torch.float32, context)
    yield "int4", (model := load("int4"))
    if brief:
        return
    for index in range(len(weights.spec.layers)):  # The FP8 head stays, so that only the layers' rounding differs.
        layer = weights.layer(index, device, torch.float32)
        model.layers[index] = replace(layer, **{name: rounded(getattr(layer, name)) for name in MATRICES})
    yield PLAIN, model
    model.head = rounded(weights.head(device, stored))
    yield "and with a 4-bit head", model


def predict(model: Model, ids: Tensor) -> Tensor:
    """Log-probabilities [position, token]."""
    cache = torch.zeros(cache_shape(model.spec, len(ids)), device=ids.device)
    return model.logits(model.forward(ids[:-1], cache, 0)).log_softmax(-1)


def score(predictions: Iterable[Tensor], exact: list[Tensor], texts: list[Tensor]) -> tuple[float, float, float]:
    """The perplexity, the KL divergence from `exact`, and the top-1 agreement with it."""
    positions = []
    for own, wanted, ids in zip(predictions, exact, texts, strict=True):
        loss = F.nll_loss(own, ids[1:], reduction="none")
        divergence = F.kl_div(own, wanted, reduction="none", log_target=True).sum(-1)
        positions.append(torch.stack([loss, divergence, (own.argmax(-1) == wanted.argmax(-1)).float()]))
    mean_loss, mean_divergence, agreement = torch.cat(positions, 1).mean(1).tolist()
    return math.exp(mean_loss), mean_divergence, agreement


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=CPU_MODEL)
    parser.add_argument("--files", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512, help="from each file")
    parser.add_argument("--brief", action="store_true", help="only 16 bits and int4, at load and calibrated")
    args = parser.parse_args()

    device, source = torch.device("cuda" if torch.cuda.is_available() else "cpu"), locate(args.model)
    source.fetch(["tokenizer.json"], "Downloading the tokenizer")
    tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    texts = [torch.tensor(ids, device=device) for ids in passages(tokenizer, args.files, args.tokens)]
    count = sum(len(ids) - 1 for ids in texts)
    print(f"{args.model}, PyTorch on {device_name(device)}, {count:,} tokens of Python {platform.python_version()}")
    print(f"{'Weights':30}{'Perplexity':>12}{'Change':>9}{'KL divergence':>15}{'Top-1 agreement':>17}")

    perplexities, agreements = {}, {}
    exact: list[Tensor] = []
    for name, model in models(source, device, args.tokens, args.brief):
        predictions: Iterable[Tensor] = map(partial(predict, model), texts)
        if not exact:
            predictions = exact = list(predictions)
        perplexities[name], divergence, agreements[name] = score(predictions, exact, texts)
        change = perplexities[name] / next(iter(perplexities.values())) - 1
        print(
            f"{name:30}{perplexities[name]:12.3f}{change:+9.1%}{divergence:15.4f}{agreements[name]:17.1%}", flush=True
        )
        del model, predictions  # Before the next is loaded.
    if args.brief:
        return 0
    return int(perplexities["int4"] >= perplexities[PLAIN] or agreements["int4"] <= agreements[PLAIN])


if __name__ == "__main__":
    sys.exit(main())
